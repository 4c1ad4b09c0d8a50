"""Job files as people save them give the jobs of a clean one, or a message that names the cause."""

from pathlib import Path

import pytest

from headrace import Error, UsageError
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import Order

ORDER = Order("pictures", "png", None, None, {"seed": 0}, Path())
CLEAN = 'prompt,size,seed,guidance\n"a café, at night",512x768,1234,7.5\n"the ""red"" one",,,\n'
JOBS = [
    ("a café, at night", {"seed": 1234, "size": (512, 768), "guidance": 7.5}),
    ('the "red" one', {"seed": 0}),
]
SEMICOLONS = 'prompt;size;seed;guidance\na café, at night;512x768;1.234;7,5\n"the ""red"" one";;;\n'
TABS = SEMICOLONS.replace(";", "\t")
JSON = '{"prompt": "a café, at night", "Size": "512x768", "seed": 1234.0, "cfg": 7.5}\n\n"the \\"red\\" one"\n'


@pytest.fixture
def rows(tmp_path):
    def read(content, name="jobs.csv", encoding=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(JobFile(tmp_path / name, encoding))

    return read


def jobs_of(rows):
    assert [row.problem for row in rows] == [None] * len(rows)
    return [(job.prompt, job.settings) for job in (ORDER.job(row.line, row.cells) for row in rows)]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN, "jobs.csv"),
        (CLEAN, "jobs"),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), "JOBS.CSV"),
        (CLEAN.replace("\n", "\r").rstrip(), "jobs.csv"),
        (CLEAN.encode("cp1252"), "jobs.csv"),
        (CLEAN.encode("utf-16-be"), "jobs.csv"),
        (CLEAN.replace("prompt,size,seed,guidance", " Text , SIZE,Seed,Guidance Scale,,"), "jobs.csv"),
        (CLEAN.replace("size", "width,height").replace("x", ","), "jobs.csv"),
        (CLEAN.replace("\n", "\n\n,,,\n"), "jobs.csv"),
        (CLEAN.replace('\n"the', '\n\ufeffprompt,size,seed,guidance\n"the') + "\x1a", "jobs.csv"),
        ("sep=;\n" + SEMICOLONS, "jobs.csv"),
        ('Prompts;;;\nThe 12" prints, for Monday\n\n' + SEMICOLONS, "jobs.csv"),
        (SEMICOLONS.replace("512x768;1.234", '512 \u00d7 768;"=""1234"""'), "jobs.csv"),
        (("My prints\n" + TABS).encode("utf-16"), "jobs.txt"),
        (f"```csv\n{CLEAN}```", "jobs.csv"),
        (JSON, "jobs.jsonl"),
        (JSON.encode("utf-8-sig"), "jobs.txt"),
    ],
)
def test_file_gives_the_jobs_of_the_clean_one(rows, content, name):
    assert jobs_of(rows(content, name)) == JOBS


@pytest.mark.parametrize(("header", "name"), [("", "jobs.txt"), ("Prompt\r\n", "jobs.txt"), ("prompt\n", "jobs.csv")])
def test_list_of_prompts_keeps_its_commas(rows, header, name):
    prompts = ["a poster, text, seed", "{red|blue} cat; oil", '12" print']
    assert jobs_of(rows(header + "\n\n".join(prompts), name)) == [(it, {"seed": 0}) for it in prompts]


def test_bad_row_has_its_line_and_takes_no_other_with_it(rows):
    found = rows('prompt,seed\n"two\nlines",1\n"open,2\nfine,3\na cat, oil,4\n"quoted",5\n')
    assert [(row.line, row.problem and row.problem.split()[1]) for row in found] == [
        *((2, None), (4, "quote"), (5, None), (6, "has"), (7, None))
    ]
    found = rows('{"prompt": "a"}\n{"prompt": \n[1]\n{"prompt": ["b"]}\n{"prompt": "\\ud800"}\n', "jobs.jsonl")
    assert [row.line for row in found if row.problem] == [2, 3, 4, 5]


def test_byte_of_another_encoding_far_into_the_file_is_named(rows):
    content = ("a long prompt " * 100 + "\n").encode() * 800 + "café\n".encode("cp1252")
    assert "--encoding" in rows(content, "jobs.txt")[-1].problem
    assert rows(content, "jobs.txt", "cp1252")[-1].cells == {"prompt": "café"}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("a cat,1\n", "jobs.csv", "no header"),
        ("prompt,text\na,b\n", "jobs.csv", "two columns for the prompt"),
        (b"PK\x03\x04\x14\x00", "jobs.xlsx", "save its sheet as CSV"),
        ('[{"prompt": "a"}]', "jobs.json", "one object on each line"),
        (CLEAN.encode("utf-16")[:-1], "jobs.csv", "UTF-16"),
    ],
)
def test_file_that_cannot_be_read_says_why(rows, content, name, message):
    with pytest.raises(Error, match=message):
        rows(content, name)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"seed": "1.000"}, "may or may not be thousands"),
        ({"seed": "1,23457E+15"}, "lost digits"),
        ({"seed": "1,5"}, "seed: .* whole number"),
        ({"guidance": "nan"}, "guidance: 'nan'"),
        ({"size": "513x512"}, "try 512x512"),
        ({"width": "512"}, "both a width and a height"),
        ({"name": "../"}, "no letter or digit"),
        ({"prompt": ""}, "no prompt"),
    ],
)
def test_cell_that_cannot_be_used_is_named(cells, message):
    with pytest.raises(UsageError, match=message):
        ORDER.job(2, {"prompt": "a cat"} | cells)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("../../etc/passwd", "etc-passwd.png"),
        ("C:\\x\\..\\y", "C-x-.-y.png"),
        ("--rf\0 *", "rf.png"),
        ("नमस्ते v1.2.png", "नमस्ते-v1.2.png"),
        ("é" * 500, "é" * 100 + ".png"),
    ],
)
def test_text_becomes_a_plain_file_name(name, file):
    assert ORDER.job(2, {"prompt": "a cat", "name": name}).file == file
    assert "/" not in ORDER.job(2, {"prompt": name}).file
