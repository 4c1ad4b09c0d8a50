"""Trained weights from the Hugging Face hub, on real photographs and text, within the fidelity rule."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from skimage import data

import headrace
from helpers import assert_faithful

pytestmark = pytest.mark.usefixtures("inference")
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def load(cls, name):
    try:
        return cls.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@every_dtype
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifier(device, name, dtype):
    model = load(transformers.AutoModelForImageClassification, name).to(device)
    # scikit-image's photographs of a cat (Stefan van der Walt) and a cup of coffee (Rachel Michetti), both CC0.
    photographs = [torch.from_numpy(it).permute(2, 0, 1)[None] / 255 for it in (data.chelsea(), data.coffee())]
    pixels = torch.cat([F.interpolate(it, (224, 224), mode="bilinear", antialias=True) for it in photographs])
    pixels = ((pixels - 0.5) / (0.25 if "resnet" in name else 0.5)).to(device)

    assert_faithful(model, lambda it, x: it(x).logits, [pixels], dtype)

    cat, coffee = (model.config.id2label[int(index)] for index in model(pixels.to(dtype)).logits.argmax(1))
    assert "cat" in cat
    assert coffee in ("espresso", "cup")
    assert headrace.report(model).replays == 3


@every_dtype
def test_t5_encoder(device, dtype):
    name = "google-t5/t5-small"
    model = load(transformers.T5EncoderModel, name).to(device)
    # Past 128 tokens, so that every bucket of relative positions is used; the short text is padded and masked.
    texts = ["The headrace carries water from the weir to the wheel, and the tailrace takes it back. " * 8, "It turns."]
    tokens = load(transformers.AutoTokenizer, name)(texts, padding=True, return_tensors="pt").to(device)
    assert tokens.input_ids.shape[1] > 128
    assert_faithful(model, lambda it, *given: it(*given)[0], [tokens.input_ids, tokens.attention_mask], dtype)
