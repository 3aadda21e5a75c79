"""Fine-tuning DistilBERT from the Hugging Face hub (a download of 270 MB). From this folder:

pip install transformers
truestep train experiment=fine_tune

The sentences are made from templates, so that the example needs no data. Put your own in `reviews`.
"""

from functools import cache
from itertools import product

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
THINGS = ("film", "meal", "hotel", "concert")
FRAMES = ("The {thing} was {word}.", "All in all, I found the {thing} {word}.")


def sentences(bad, good):
    return [
        (frame.format(thing=thing, word=word), label)
        for label, words in enumerate((bad.split(), good.split()))
        for frame, thing, word in product(FRAMES, THINGS, words)
    ]


def reviews():
    # The validation words never occur in training, so only what the model knew before can help.
    return {
        "train": sentences(
            "bad awful dull poor horrible boring disappointing unpleasant",
            "good great lovely superb wonderful enjoyable excellent pleasant",
        ),
        "val": sentences("dreadful terrible lousy", "fantastic delightful brilliant"),
    }


@cache
def tokeniser():
    return AutoTokenizer.from_pretrained(NAME)


def tokenise(items):
    texts, labels = zip(*items, strict=True)
    encoded = tokeniser()(list(texts), padding=True, truncation=True, return_tensors="pt")
    return {**encoded, "labels": torch.tensor(labels)}


def classifier(out_features):
    return AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=out_features)
