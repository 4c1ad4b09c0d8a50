"""The text of the speech benchmarks. No two sentences have the same number of phonemes, in Piper or in Kokoro."""

WARM_UP = "Ready."

SENTENCES = (
    "The ferry left the harbor a little after dawn, with only nine passengers and a crate of hens on board.",
    "Nobody spoke for the first hour.",
    "By then the wind had turned to the north, and the island lay ahead of us like a grey thumb on the water.",
    "Had anyone told the keeper that we were coming?",
    "My aunt, who had made the crossing in 1987, remembered a village of forty houses, a school and two rival "
    "bakeries.",
    "We found eleven chimneys still smoking.",
    "Dr. Walker met us on the pier and asked, rather sharply, whether we had brought the medicine.",
    "It had cost $240, and it was packed in straw at the bottom of my bag.",
    "What a relief it was to put that bag down!",
    "The road climbed between stone walls, past a chapel with no roof and a field where three horses stood asleep.",
    "At the top, the whole coast came into view, from the red cliffs in the west to the long white beach "
    "and the salt marsh in the east.",
    '"You will want some tea," said the keeper, "and after that you will want to see the lamp."',
    "He was right on both counts.",
    "There are one hundred and twelve steps in the tower, and he took them without once touching the rail.",
    "The lens weighs almost four tons, yet a child could turn it with one finger.",
    "Every evening he winds the clock and writes down the weather.",
    "Why does he stay, when a machine could do the job?",
    "He thought about the question for so long that I began to wish I had not asked it.",
    "A machine, he answered at last, would never notice a fishing boat that was late coming home, and "
    "would certainly not row out to look for it.",
    "That night a storm broke over the island, and the rain struck the windows like handfuls of gravel.",
    "I lay awake and counted the seconds between one flash and the next.",
    "In the morning the beach was covered with weed, broken planks, and thousands of small blue shells that none of us "
    "could name.",
    "The children gathered them in buckets and sold them back to us.",
    "We spent the next week measuring the old houses, drawing their doors and windows, and writing down who had lived "
    "in each of them, and for how long.",
    "Some families had gone to Canada; others had moved to town.",
    "One woman kept all their keys on a single iron ring, just in case.",
    "She knew each key by touch.",
    "On our last evening the whole village came to the school, where somebody played the fiddle badly and everybody "
    "danced until the generator ran out of fuel.",
    "The ferry was two hours late, which surprised no one but me.",
    "As we pulled away, the keeper raised one hand from the gallery, then turned around and went slowly "
    "inside to his work.",
    "I have been meaning to go back ever since.",
    "Perhaps I shall, next spring, when the days are longer and the sea has had time to forget the winter we gave it.",
)

PASSAGE = " ".join(SENTENCES)
