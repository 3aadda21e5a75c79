"""transformers, peft, datasets and torchmetrics. They are imported only by the cases' makers."""

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from support.parity import Case, case
from support.research.losses import SIZE, net
from support.research.models import Summed, entropy, points

VOCABULARY = 16
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16}
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def pad(items):
    def padded(key):
        rows = [torch.as_tensor(item[key]) for item in items]
        if rows[0].ndim == 0:
            return torch.stack(rows)
        return pad_sequence(rows, batch_first=True, padding_value=PADDING[key])

    return {key: padded(key) for key in items[0]}


def texts(labels_of):
    rows = [torch.randint(3, VOCABULARY, (3 + index * 5 % 8,)) for index in range(SIZE)]
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": labels_of(row)}
        for row in rows
    ]


def own_loss(model, data, **more):
    def plain(model, batch):
        return model(**batch).loss

    return Case(
        model, data, None, plain, settings={"task": "model_loss"}, **{"collate": pad} | more
    )


def gpt2(dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, **sizes, **ids, **rates))


def bert(head, **settings):
    import transformers

    config = transformers.BertConfig(vocab_size=VOCABULARY, **SMALL, **NO_DROPOUT, **settings)
    return getattr(transformers, f"BertFor{head}")(config)


@case
def gpt2_with_uneven_padding():
    def metrics(model, batch):
        outputs, labels = model(**batch), batch["labels"][:, 1:]
        right = (outputs.logits[:, :-1].argmax(2) == labels)[labels != -100]
        return {"perplexity": outputs.loss.exp(), "accuracy": right.float().mean()}

    return own_loss(gpt2(), texts(torch.clone), metrics=metrics)


@case
def gpt2_with_dropout_that_arrives_in_eval():
    return own_loss(gpt2(dropout=0.1).eval(), texts(torch.clone), splits=False)


@case
def llama_with_a_masked_prompt():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **SMALL))
    return own_loss(model, texts(lambda row: row.masked_fill(torch.arange(len(row)) < 4, -100)))


@case
def t5_with_uneven_padding():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return own_loss(
        T5ForConditionalGeneration(config), texts(lambda row: row[1::2].flip(0)), lr=0.02
    )


@case
def bert_masked_language_model():
    items = texts(lambda row: row.masked_fill(torch.rand(len(row)) > 0.25, -100))
    for item in items:
        item["input_ids"] = item["input_ids"].masked_fill(item["labels"] != -100, 1)
    return own_loss(bert("MaskedLM"), items)


@case
def bert_token_classification():
    return own_loss(bert("TokenClassification", num_labels=3), texts(lambda row: row % 3))


@case
def bert_question_answering():
    items = texts(torch.clone)
    for item in items:
        item |= {"start_positions": 0, "end_positions": len(item.pop("labels")) - 1}
    return own_loss(bert("QuestionAnswering"), items)


@case
def bert_on_a_datasets_table_with_its_label_column():
    from datasets import Dataset

    rows = [{**item, "label": item.pop("labels")} for item in texts(lambda row: row[0] % 2)]
    keys = ("input_ids", "attention_mask", "label")
    table = Dataset.from_list([{key: row[key].tolist() for key in keys} for row in rows])

    def outputs(model, batch):
        return model(batch["input_ids"], batch["attention_mask"], labels=batch["label"])

    def metrics(model, batch):
        return {
            "accuracy": (outputs(model, batch).logits.argmax(1) == batch["label"]).float().mean()
        }

    return Case(
        bert("SequenceClassification"),
        table.with_format("torch"),
        plain=lambda model, batch: outputs(model, batch).loss,
        collate=pad,
        metrics=metrics,
        settings={"task": "model_loss"},
    )


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(image_size=8, patch_size=4, num_labels=3, **SMALL)
    items = [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 3} for i in range(SIZE)]
    return ViTForImageClassification(config), items


@case
def vision_transformer_with_its_own_loss():
    return own_loss(*vit(), collate=None, lr=0.01)


@case
def vision_transformer_in_the_built_in_task():
    return Case(*vit(), plain=lambda model, batch: model(**batch).loss, lr=0.01)


@case
def vision_transformer_with_a_loss_function():
    return Case(*vit(), functional.cross_entropy, lambda model, batch: model(**batch).loss, lr=0.01)


@case
def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return own_loss(get_peft_model(gpt2(), config), texts(torch.clone), lr=0.5)


@case
def lora_with_dropout_on_a_base_in_eval():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    model = get_peft_model(gpt2(dropout=0.1).eval(), config)
    return own_loss(model, texts(torch.clone), lr=0.5, splits=False)


@case
def torchmetrics_in_a_task():
    from torchmetrics.classification import MulticlassAccuracy

    class Scored(Summed):
        def __init__(self):
            self.accuracy = MulticlassAccuracy(2, average="micro")

        def metrics(self, outputs, batch):
            return {"accuracy": self.accuracy(outputs, batch.targets)}

    def metrics(model, batch):
        return {"accuracy": MulticlassAccuracy(2, average="micro")(model(batch[0]), batch[1])}

    return Case(net(2), points(), Scored(), entropy, metrics=metrics)
