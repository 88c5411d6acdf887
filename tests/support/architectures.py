"""Tiny models of many transformers architectures, each with a few examples of unequal length."""

import torch
import transformers as T
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 67
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LAYERS = _SIZES | {"intermediate_size": 24, "initializer_range": 0.2}
_TEXT = _TOKENS | _LAYERS
_GROUPED = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = _TOKENS | {"d_model": 16, "init_std": 0.2, "decoder_start_token_id": 0}
_SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
_T5 = _TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_T5 |= {"decoder_start_token_id": 0}
_WAVE = _LAYERS | {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 2)}
_WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "vocab_size": 9}
_PATCHES = _LAYERS | {"image_size": 16, "patch_size": 8, "num_labels": 5}
_DISTIL = _TOKENS | _SIZES | {"hidden_dim": 24, "initializer_range": 0.2}
_DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}

# By name: the kind of data, the class, and its configuration.
ARCHITECTURES = {
    "gpt2": ("causal", "GPT2LMHeadModel", _TOKENS | _SIZES | {"initializer_range": 0.2}),
    "llama": ("causal", "LlamaForCausalLM", _TEXT),
    "llama, dynamic rotary": (
        "causal",
        "LlamaForCausalLM",
        _TEXT | {"max_position_embeddings": 6, "rope_parameters": _DYNAMIC},
    ),
    "mistral": ("causal", "MistralForCausalLM", _GROUPED | {"sliding_window": 4}),
    "mixtral": ("causal", "MixtralForCausalLM", _GROUPED | {"output_router_logits": True}),
    "qwen3": ("causal", "Qwen3ForCausalLM", _GROUPED),
    "gemma2": ("causal", "Gemma2ForCausalLM", _GROUPED | {"vocab_size": 4100}),
    "phi": ("causal", "PhiForCausalLM", _TEXT | {"vocab_size": 4100}),
    "cohere": ("causal", "CohereForCausalLM", _TEXT | {"vocab_size": 4100}),
    "opt": ("causal", "OPTForCausalLM", _TOKENS | _SIZES | {"ffn_dim": 24, "init_std": 0.2}),
    "bloom": ("causal", "BloomForCausalLM", _TOKENS | _SIZES | {"initializer_range": 0.2}),
    "gpt-neox": ("causal", "GPTNeoXForCausalLM", _TEXT),
    "mamba": ("causal", "MambaForCausalLM", _TOKENS | {"hidden_size": 16, "num_hidden_layers": 1}),
    "bart's decoder": ("causal", "BartForCausalLM", _SEQ2SEQ),
    "bert": ("masked", "BertForMaskedLM", _TEXT),
    "roberta": ("masked", "RobertaForMaskedLM", _TEXT),
    "albert": ("masked", "AlbertForMaskedLM", _TEXT | {"embedding_size": 8}),
    "convbert": ("masked", "ConvBertForMaskedLM", _TEXT | {"embedding_size": 16}),
    "fnet": ("masked", "FNetForMaskedLM", _TEXT),
    "t5": ("translation", "T5ForConditionalGeneration", _T5 | {"vocab_size": 4100}),
    "bart": ("translation", "BartForConditionalGeneration", _SEQ2SEQ),
    "marian": ("translation", "MarianMTModel", _SEQ2SEQ),
    "distilbert classifier": ("classifier", "DistilBertForSequenceClassification", _DISTIL),
    "deberta classifier": (
        "classifier",
        "DebertaV2ForSequenceClassification",
        _TEXT | {"pooler_hidden_size": 16},
    ),
    "gpt2 classifier": ("classifier", "GPT2ForSequenceClassification", _TOKENS | _SIZES),
    "llama classifier without a padding token": (
        "classifier",
        "LlamaForSequenceClassification",
        _TEXT | {"pad_token_id": None},
    ),
    "xlnet classifier": (
        "classifier",
        "XLNetForSequenceClassification",
        _TOKENS | {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24},
    ),
    "electra tagger": ("masked", "ElectraForTokenClassification", _TEXT | {"num_labels": 9}),
    "bert answers": ("answers", "BertForQuestionAnswering", _TEXT),
    "whisper": (
        "spectra",
        "WhisperForConditionalGeneration",
        _SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 16},
    ),
    "wav2vec2": ("waves", "Wav2Vec2ForCTC", _WAVE),
    "hubert classifier": ("waves", "HubertForSequenceClassification", _WAVE),
    "vit": ("images", "ViTForImageClassification", _PATCHES),
    "dinov2": ("images", "Dinov2ForImageClassification", _PATCHES),
    "convnext": (
        "images",
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 5},
    ),
    "segformer": (
        "images",
        "SegformerForSemanticSegmentation",
        {"num_encoder_blocks": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 4}
        | {"num_attention_heads": [1, 2], "sr_ratios": [1, 1], "decoder_hidden_size": 8},
    ),
}


def build(name):
    kind, model, settings = ARCHITECTURES[name]
    model = getattr(T, model)
    return model(model.config_class(**settings)).eval(), examples(kind)


def examples(kind):
    """Each as a batch of one, with no padding."""
    rows = []
    for length, other in zip((5, 9, 3, 7), (4, 2, 6, 3), strict=True):
        target = {"labels": torch.randint(3, VOCABULARY, (1, other))}
        text = {"input_ids": torch.randint(3, VOCABULARY, (1, length))}
        rows.append(
            {
                "translation": text | target,
                "spectra": {"input_features": torch.randn(1, 4, 12)} | target,
                "waves": {"input_values": torch.randn(1, 20 * length)},
                "images": {"pixel_values": torch.randn(1, 3, 16, 16)},
            }.get(kind, text)
        )
    return rows


def collated(rows, side):
    """As a tokenizer or a feature extractor pads them. Targets are always padded on the right."""
    batch = {}
    for key in rows[0]:
        each = [row[key][0] for row in rows]
        filler = {"labels": -100, "input_ids": 1}.get(key, 0)
        batch[key] = pad_sequence(each, True, filler, "right" if key == "labels" else side)
        if key in ("input_ids", "input_values"):
            ones = [torch.ones(len(one), dtype=torch.long) for one in each]
            batch["attention_mask"] = pad_sequence(ones, True, 0, side)
    return batch
