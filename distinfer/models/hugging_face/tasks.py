"""What a model is for, from the class that its config.json names."""

from enum import Enum
from typing import Any

_GENERATING = ("ForConditionalGeneration", "EncoderDecoderModel", "MTModel", "ForSpeechSeq2Seq")


class Task(Enum):
    """Each with the endings of its classes' names."""

    CLASSES = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
    TOKEN_CLASSES = ("ForTokenClassification",)
    ANSWERS = ("ForQuestionAnswering",)
    MASKED_TOKENS = ("ForMaskedLM",)
    GENERATION = _GENERATING
    NEXT_TOKEN = ("ForCausalLM", "LMHeadModel")
    OBJECTS = ("ForObjectDetection",)
    FEATURES = ("Model", "ForPreTraining")
    OTHER = ("",)


def architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def task_of(config: dict[str, Any]) -> Task:
    name = architecture(config)
    return next(task for task in Task if name.endswith(task.value)) if name else Task.FEATURES
