"""LoRA teaches DistilGPT2 (a download of 350 MB) to answer a speech in a play. From this folder:

pip install transformers peft
truestep train experiment=lora data.path=tinyshakespeare.txt hydra.run.dir=outputs/lora
truestep export outputs/lora --format hf --out adapter
"""

from itertools import pairwise
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import truestep

IGNORED = -100
PROMPTS = ("ROMEO:\nWhat light is that?\n\nJULIET:\n", "KING:\nWhere is my son?\n\nMESSENGER:\n")


def dialogues(path, pretrained, longest, held_out):
    """The prompt is a speech and the next speaker's name. Only the answer has labels."""
    tokenizer, items = AutoTokenizer.from_pretrained(pretrained), []
    for speech, reply in pairwise(Path(path).read_text("utf-8").split("\n\n")):
        speaker, _, words = reply.partition("\n")
        prompt = tokenizer.encode(f"{speech}\n\n{speaker}\n")
        answer = [*tokenizer.encode(words), tokenizer.eos_token_id]
        if words and len(prompt + answer) <= longest:
            items.append((prompt + answer, [IGNORED] * len(prompt) + answer))
    # The last answer in training is the first held-out prompt, so that item is left out.
    return {"train": items[: -held_out - 1], "val": items[-held_out:]}


def pad(items):
    ids, labels = ([torch.tensor(row) for row in rows] for rows in zip(*items, strict=True))
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def with_adapter(pretrained, rank):
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained), config)


class Answering(truestep.Task):
    """The loss is as under task=model_loss. This task adds the samples."""

    def __init__(self, pretrained):
        self.tokenizer = AutoTokenizer.from_pretrained(pretrained)

    def forward(self, model, batch):
        return model(**batch.inputs, labels=batch.targets)

    def weight(self, batch):
        return (batch.targets[:, 1:] != IGNORED).sum()

    def loss(self, outputs, batch):
        return outputs.loss * self.weight(batch)

    def samples(self, model):
        texts, end = [], self.tokenizer.eos_token_id
        for prompt in PROMPTS:
            inputs = self.tokenizer(prompt, return_tensors="pt").to(model.device)
            tokens = model.generate(**inputs, max_new_tokens=24, do_sample=True, pad_token_id=end)
            texts.append(self.tokenizer.decode(tokens[0], skip_special_tokens=True))
        return {"answers": texts}
