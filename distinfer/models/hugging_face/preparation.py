"""How transformers prepares a model's inputs: as files for the feeds, and as examples for the export."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from distinfer.errors import Refused
from distinfer.models.folder import ModelFolder
from distinfer.models.hugging_face.checkpoint import VOCABULARIES

Example = dict[str, Any]
_TEXTS = (
    "The ferry to Ærø leaves at 7:45, and Dr. Müller's CAFÉ opens then too.",
    " Two  spaces,\ta tab, 東京 and 🙂",
    "no",
)
_IMAGE_KEYS = (
    *("do_resize", "size", "size_divisor", "resample", "crop_pct", "do_center_crop", "crop_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_flip_channel_order"),
)


def text_examples(source: Path, target: Path, takes: Collection[str], config: Any) -> list[Example]:
    """Batches of several shapes. Writes a tokenizer.json where the model has none that gives the library's ids."""
    folder = ModelFolder([source])
    if not any(map(folder.find, (*VOCABULARIES, "tokenizer.model"))):
        raise Refused("the model has no tokenizer; save it beside the weights with save_pretrained()")
    library = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not (tokenizer := getattr(library, "backend_tokenizer", None)):
        raise Refused(f"{type(library).__name__} cannot be turned into a tokenizer.json")
    if folder.settings("sentence_bert_config.json").get("do_lower_case"):
        steps = filter(None, (tokenizers.normalizers.Lowercase(), tokenizer.normalizer))
        tokenizer.normalizer = tokenizers.normalizers.Sequence(list(steps))
    own = folder.find("tokenizer.json")
    if not own or _behaviour(type(tokenizer).from_file(str(own))) != _behaviour(tokenizer):
        tokenizer.save(str(target / "tokenizer.json"), pretty=False)
    settings = {key: getattr(library, key) for key in ("model_max_length", "pad_token", "truncation_side")}
    (target / "tokenizer_config.json").write_text(json.dumps(settings))

    # A classifier on a decoder finds the last token by this id, and refuses a batch without one.
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = -1 if library.pad_token_id is None else library.pad_token_id
    names = [name for name in ("input_ids", "attention_mask") if name in takes]
    names += ["token_type_ids"] if "token_type_ids" in takes and "token_type_ids" in library.model_input_names else []
    longest = min(filter(None, (folder.position_limit(), folder.max_length(), 200)))

    def batch(texts: list[Any]) -> Example:
        rows = library(texts, truncation=True, max_length=longest, return_attention_mask=True)
        fill = {"input_ids": library.pad_token_id or 0}
        columns = {name: [torch.tensor(row) for row in rows[name]] for name in names}
        return {name: torch.nn.utils.rnn.pad_sequence(columns[name], True, fill.get(name, 0)) for name in names}

    return [batch([_TEXTS[1], _TEXTS[2]]), batch([_TEXTS[2]]), batch([(text, _TEXTS[0] * 9) for text in _TEXTS])]


def _behaviour(tokenizer: Any) -> list[Any]:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return [(row.ids, row.type_ids) for row in tokenizer.encode_batch([*_TEXTS, _TEXTS[:2]])]


def image_examples(source: Path, target: Path) -> list[Example]:
    """Batches of several shapes. Writes the processor's settings, with the defaults of its class filled in."""
    if not (source / "preprocessor_config.json").exists():
        raise Refused("the model has no preprocessor_config.json; save its image processor with save_pretrained()")
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False, backend="pil")
    settings = json.loads(processor.to_json_string())
    known = {key: settings[key] for key in _IMAGE_KEYS if settings.get(key) is not None}
    switches = {key: bool(settings.get(key)) for key in _IMAGE_KEYS if key.startswith("do_")}
    (target / "preprocessor_config.json").write_text(json.dumps(known | switches, sort_keys=True))

    random, shapes = np.random.default_rng(0), ((2, 96, 128), (1, 128, 96), (3, 64, 64))
    batches = (list(random.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes)
    return [{"pixel_values": processor(images, return_tensors="pt")["pixel_values"]} for images in batches]
