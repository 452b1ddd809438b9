"""One rank. The same object runs inside a Ray actor and inside the `submit` process."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import distinfer
from distinfer.backends import devices
from distinfer.cache import Cache
from distinfer.comm.post import Post
from distinfer.comm.rings import pose_as_own_host
from distinfer.data.codec import RowDecoder, RowEncoder
from distinfer.data.dataset import InputFile
from distinfer.data.feeds.base import Workshop
from distinfer.data.output.folder import StagedPart
from distinfer.data.shards import Shard
from distinfer.errors import JobFailed, Lost, Refused, one_line
from distinfer.fleet.candidates import GPU_EXTRA
from distinfer.fleet.depot import Depot
from distinfer.fleet.extensions import open_extensions
from distinfer.fleet.futures import in_thread, mapped
from distinfer.fleet.micro_batches import LEADER, Rank
from distinfer.fleet.order import Draft, Host, LoadReport, Verdict, WorkOrder
from distinfer.fleet.scorer import Scorer
from distinfer.fleet.wary import WaryDecoder, WaryEncoder, sample_screen
from distinfer.runtime.machine import Machine
from distinfer.runtime.predictor import Model, Predictor
from distinfer.runtime.variant import Variant

if TYPE_CHECKING:
    from distinfer.fleet.examiner import Examiner
    from distinfer.fleet.profiler import Recording


class Worker:
    """The driver calls `open` and `load` on every rank. The rest is for leaders."""

    def __init__(self, cores: int, post: Post | None = None) -> None:
        self._cores, self._post = cores, post
        self._resources = ExitStack()
        self._examiner: Examiner | None = None
        self._encoder: WaryEncoder | None = None
        self._decoder: WaryDecoder | None = None
        self._scorer: Scorer | None = None
        self._rank: Rank | None = None

    def serve(self, method: str, *arguments: Any) -> Future[Any]:
        """Returns at once. Shards are queued in the order of the calls; anything else gets a thread."""
        work = self.score(*arguments) if method == "score" else in_thread(getattr(self, method), *arguments)
        return mapped(work, on_error=self._explained)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, MemoryError):
            return JobFailed(f"out of memory ({one_line(error)}); set a smaller 'batch'")
        if isinstance(error, OSError) or type(error).__module__.startswith("cupy"):
            return JobFailed(f"on {socket.gethostname()}: {one_line(error)}")
        if isinstance(error, JobFailed) and error.at and self._scorer is None:
            return Refused(str(error), error.at)  # the sample has shown it, before any work
        return error

    def open(self, order: WorkOrder, setbacks: int = 0) -> Host:
        """`setbacks` counts the workers that were lost before any got ready."""
        node, self._screen = socket.gethostname(), sample_screen(setbacks)
        self._patience = order.job.parallel.deadline * 4 ** min(setbacks, 2)
        if order.version != distinfer.__version__:
            raise Refused(f"{node} has distinfer {distinfer.__version__}, and this is {order.version}", ("cluster",))
        if (self._post is None or self._post.rank == LEADER) and (refusal := order.storage.refusal()):
            raise refusal
        missing = devices.missing_gpu_libraries() if order.on_gpu else []
        if missing and (devices.count_gpus() or missing != ["CuPy"]):
            raise Refused(f"{node} lacks {' and '.join(missing)}; {GPU_EXTRA}, or set device=cpu", ("device",))
        self._order, cache = order, Cache()
        extensions = open_extensions(order.job, order.extensions, cache, self._resources)
        self._machine = Machine.detect(cache, self._cores, order.on_gpu, order.job, extensions)
        if order.on_gpu and not order.plan_only and not self._machine.gpu:
            raise Refused(f"the NVIDIA driver on {node} shows no GPU", ("device",))
        if self._post and order.topology.ranks > 1:
            if order.job.parallel.share_gpu:
                pose_as_own_host(self._post.rank)
            self._rank = Rank(self._post, order.topology.rings, order.micro_batches)
        self._workshop = Workshop(cache, self._cores, self._resources)
        self._depot = Depot(cache, self._resources)
        kind = self._machine.gpu or ("GPU" if order.on_gpu else "CPU")
        return Host(kind, node, devices.installed_backends(order.on_gpu), self._machine.precisions(order.on_gpu))

    def depot(self, method: str, *arguments: Any) -> Any:
        return self._depot(method, *arguments)

    def _encode(self) -> RowEncoder:
        self._encoder = self._encoder or WaryEncoder(self._order.binding, self._workshop)
        self._encoder.screen = self._screen
        return self._encoder

    def _decode(self) -> RowDecoder:
        self._decoder = self._decoder or WaryDecoder(self._order.binding, self._workshop, self._draft.layouts)
        return self._decoder

    def _examine(self, files: Sequence[InputFile] = ()) -> Examiner:
        from distinfer.fleet.examiner import Examiner  # most workers never need it

        self._examiner = self._examiner or Examiner(self._order, self._machine, self._encode(), files)
        return self._examiner

    def recall(self, files: Sequence[InputFile], variant: Variant) -> Verdict | None:
        return self._examine(files).recall(variant)

    def draft(self, files: Sequence[InputFile], variant: Variant) -> Draft:
        return self._examine(files).draft(variant)

    def load(self, draft: Draft) -> LoadReport:
        self._draft = draft
        vars(self).pop("_model", None)  # the variant before this one gives its memory back first
        if self._rank:
            predictor = self._rank.load(draft.plan, self._machine, draft.variant)
        else:
            predictor = Predictor(draft.plan.ranks[0], self._machine, draft.variant)
        self._model: Model = self._rank or predictor
        return LoadReport(predictor.plan, *map(tuple, (predictor.artefacts, predictor.blamed_nodes, predictor.notes)))

    def judge(self, variant: Variant, loaded: Sequence[LoadReport]) -> Verdict:
        return self._examine().judge(variant, self._draft, loaded, self._model)

    def settle(self, loaded: Sequence[LoadReport], verdict: Verdict) -> tuple[Draft, pa.Schema, list[str]]:
        """Gives the draft as it will run, the output's schema, and notes."""
        examiner, notes = self._examine(), list[str]()
        examiner.require_pass(self._draft, loaded, self._model)
        self._draft = replace(self._draft, rules=(verdict.timing and verdict.timing.rules) or self._draft.rules)
        if self._may_decode_on_gpu():
            if cause := examiner.objection_to(self._encode_on_gpu, self._draft, self._model):
                notes.append(f"images are decoded on the CPU: {cause}")
            self._draft = replace(self._draft, decodes_on_gpu=not cause)
        return self._draft, examiner.trial(self._draft, self._model, self._decode()), notes

    def _may_decode_on_gpu(self) -> bool:
        is_whole_on_gpu = len(self._draft.plan.ranks) == 1 and self._draft.plan.ranks[0].on_gpu
        gains = any(feed.can_use_gpu for feed in self._order.binding.feeds)
        return is_whole_on_gpu and gains and devices.decodes_jpeg_on_gpu()

    def _encode_on_gpu(self) -> RowEncoder:
        encoder = WaryEncoder(self._order.binding, replace(self._workshop, has_gpu=True))
        encoder.screen = self._screen
        return encoder

    def start(self, schema: pa.Schema) -> float:
        """Gives the longest that a feed or fetch has taken on the sample."""
        self._examiner = None  # with its copy of the model
        self._screen = None
        encode = self._encode_on_gpu() if self._draft.decodes_on_gpu else self._encode()
        self._scorer = Scorer(self._order, self._draft, schema, self._model, encode, self._decode())
        self._resources.callback(self._scorer.close)
        return max(step.longest_seconds for step in (self._encoder, self._decoder) if step)

    def profile(self, files: Sequence[InputFile], schema: pa.Schema) -> Recording:
        from distinfer.fleet.profiler import record

        assert isinstance(self._model, Predictor)
        encode = self._encode_on_gpu() if self._draft.decodes_on_gpu else self._encode()
        return record(self._order, files, self._draft, schema, self._model, encode, self._decode())

    def score(self, shard: Shard) -> Future[StagedPart]:
        assert self._scorer is not None
        return self._scorer.submit(shard)

    def read_ahead(self, shard: Shard) -> None:
        assert self._scorer is not None
        self._scorer.read_ahead(shard)

    def rehearse(self) -> None:
        assert self._scorer is not None
        self._scorer.rehearse()

    def pulse(self) -> int:
        """How many rows it has run so far."""
        if self._rank and (error := self._rank.error):
            if isinstance(error, Refused | MemoryError):  # starting again would not help
                raise error
            raise Lost(f"rank {self._rank.number} failed: {type(error).__name__}: {one_line(error)}")
        if self._scorer:
            return self._scorer.rows_run
        if any(step and step.busy_seconds > self._patience for step in (self._encoder, self._decoder)):
            advice = "raise parallel.deadline if it needs longer"
            raise Lost(f"a feed or fetch did not get through the sample in {self._patience:g} s; {advice}")
        return 0

    def close(self) -> None:
        if self._post:
            self._post.close()  # first, or the scorer would wait for micro-batches in flight
        self._resources.close()
