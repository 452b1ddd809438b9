"""Likely mistakes. Each gives one short line on stderr that says what to do, and no traceback."""

import shlex
import socket

import pytest

from distinfer.backends import devices
from distinfer.models.hugging_face import export
from tests.support import data, task_models
from tests.support.command import command

JOB = "model: model\ninput: in\noutput: out\nfeed: [{text: review}]\nfetch: {label: {apply: label}}\n"
MISTAKES = {
    "submit job.yml": "cannot read the job file job.yml",
    "submit job.yaml precison=fp16": "did you mean 'precision'?",
    "submit job.yaml precision=float16": "did you mean 'fp16'?",
    "submit job.yaml feed.0.text=reveiw": "did you mean 'review'?",
    "submit job.yaml feed.0.text=stars": "the column 'stars' is int64, but 'text' takes strings",
    "submit job.yaml 'feed=[{column: review, to: input_ids}]'": "to tokenise it, use 'text'",
    "submit job.yaml feed=[]": "add a feed such as {text: COLUMN}",
    "submit job.yaml feed.0.max_length=9999": "the model takes at most 64 tokens",
    "submit job.yaml fetch.label.tensor=logit": "did you mean 'logits'?",
    "submit job.yaml fetch.label.apply=softmx": "did you mean 'softmax'?",
    "submit job.yaml fetch.stars=logits": "fetch it under another name",
    "submit job.yaml fetch.e.apply=mean_chunks": "needs a text feed with 'overflow: {chunk",
    "submit job.yaml model=owner/name": "a model on the Hub is written hf://owner/name",
    "submit job.yaml model=checkpoint": "install distinfer with its 'export' extra",
    "submit job.yaml model=pickled": "save the model as safetensors",
    "submit job.yaml input=inn": "inn does not exist",
    "submit job.yaml output=model": "use an empty folder",
    "submit job.yaml device=gpu": "this machine has no NVIDIA GPU; use the CPU",
    "submit job.yaml cluster=head": "a Ray address such as 'head:6379'",
    "submit job.yaml cluster={closed}": "check the address and that its head is running",
    "submit job.yaml batch.rows 64": "expected key=value",
    "submit tabs.yaml": "line 2: not valid YAML: a tab indents this line; use spaces",
    "init model in --column reviews": "did you mean 'review'?",
    "init model numbers.csv": "the model needs a column of text, but the input has 'a' (int64)",
    "init model in --column review --column review --column stars": "takes a text or a pair",
    "init model .": "name another folder with --output",
    "submit job.yaml 'fetch.label.apply=[softmax, {cast: int8}]'": "which int8 would lose; cast to float16",
    "status in": "give the folder that the job names as its 'output'",
}


@pytest.mark.parametrize("typed", MISTAKES)
def test_mistake(work, typed, monkeypatch):
    task_models.text_classifier(work / "model", max_position_embeddings=64)
    data.write(work.input, {"review": data.texts(3), "stars": [1, 2, 3]})
    for name, text in (("job.yaml", JOB), ("tabs.yaml", "model:\n\tpath: m"), ("numbers.csv", "a,b\n1,2\n")):
        (work / name).write_text(text)
    for name in ("checkpoint/model.safetensors", "pickled/pytorch_model.bin"):
        task_models.write_json((work / name).parent, "config.json", {"model_type": "bert"})
        (work / name).touch()
    monkeypatch.setattr(export, "missing_export_libraries", lambda: ["torch"])
    monkeypatch.setattr(devices, "count_gpus", int)
    monkeypatch.chdir(work.folder)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = command(*shlex.split(typed.replace("{closed}", f"127.0.0.1:{deaf.getsockname()[1]}")))
    complaint = result.stderr
    assert (result.returncode, result.stdout) == (75 if "{closed}" in typed else 2, "")
    assert MISTAKES[typed] in complaint
    assert (complaint.count("\n"), len(complaint.replace(str(work.folder), "")) < 240) == (1, True)
    assert not work.output.exists()
