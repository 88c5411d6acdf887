"""Tiny Hugging Face models from a configuration, and sentences for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 31
_SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


def gpt2(kind=transformers.GPT2LMHeadModel, **changes):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return kind(transformers.GPT2Config(**_SHARED | sizes | no_dropout | changes)).eval()


def bert(kind=transformers.BertForSequenceClassification, **changes):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    more = {"intermediate_size": 12, "max_position_embeddings": 32, "initializer_range": 0.3}
    return kind(transformers.BertConfig(**_SHARED | sizes | more | changes)).eval()


def sentences(count=9, longest=7, vocabulary=VOCABULARY):
    return [torch.randint(3, vocabulary, (2 + n % (longest - 1),)).tolist() for n in range(count)]


def padded(rows, side="right"):
    def pad(tensors):
        return torch.nn.utils.rnn.pad_sequence(tensors, True, padding_side=side)

    each = [torch.tensor(row) for row in rows]
    return {"input_ids": pad(each), "attention_mask": pad([torch.ones_like(row) for row in each])}


def divergences(anchor, model, rows):
    """The KL at each position of each sentence, which is run alone and so without padding."""
    found = []
    for row in rows:
        p, q = (n(torch.tensor([row])).logits[0].double().log_softmax(-1) for n in (anchor, model))
        found.append((p.detach().exp() * (p.detach() - q)).sum(-1).reshape(-1))
    return found


def kl_per_token(anchor, model, rows):
    return torch.cat(divergences(anchor, model, rows)).mean()


def save_tokenizer(folder, words=range(VOCABULARY)):
    core = Tokenizer(models.WordLevel({f"w{word}": n for n, word in enumerate(words)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


TEMPLATE = (
    "{% for m in messages %}[{{m.role}}]{{m.content}}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer(template=None, starts=False):
    """A token for each byte, after <pad>, <s> and </s>."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if starts:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    )
