"""An export as one ONNX file, which is checked against torch before anybody sees it."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core.errors import InputError
from fedkin.core.rows import decode
from fedkin.core.seeding import seeded
from fedkin.exports.export import Export

ONNX, INPUT = "model.onnx", "x"
TRACED_ROWS, CHECKED_ROWS, TOLERANCE = 3, (1, 11), 1e-4


def import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(
            "--onnx needs the `onnx` extra: pip install onnx onnxscript onnxruntime"
        ) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def input_type(preprocessing: dict[str, Any]) -> str:
    return (
        "uint8"
        if preprocessing["pixels"]
        else "int64"
        if preprocessing["kind"] == "tokens"
        else "float32"
    )


class WholePredictor(nn.Module):
    """From stored rows to probabilities, or to predictions in their units."""

    def __init__(self, export: Export) -> None:
        super().__init__()
        modules, self.predictor = export.parts
        self.models, self.kind = nn.ModuleList(modules), export.about["preprocessing"]["kind"]
        self.task, self.output = (
            export.task,
            "probabilities" if export.task.has_probabilities else "prediction",
        )
        origin, one = export.task.in_units(np.array([0.0, 1.0]))
        self.units = torch.tensor([origin, one - origin], dtype=torch.float64)
        self.needs_doubles = bool(np.spacing(np.float32(abs(origin))) > TOLERANCE * (one - origin))
        """Whether a measurement lies so far from 0 that float32 would blur its spread."""

    def forward(self, stored: Tensor) -> Tensor:
        x = decode(stored, self.kind)
        linked = self.predictor.probabilities(
            [model(x.clone()) for model in self.models], self.task
        )
        if not self.needs_doubles:
            return self.task.in_units(linked)
        return linked.double() * self.units[1] + self.units[0]


def _made_up(whole: WholePredictor, preprocessing: dict[str, Any], rows: int) -> Tensor:
    shape, kind = (rows, *preprocessing["shape"]), input_type(preprocessing)
    if kind == "uint8":
        return torch.randint(256, shape, dtype=torch.uint8)
    if kind == "float32":
        x = torch.randn(shape)
        x[::2].abs_()  # for a model that takes roots or logarithms
        return x
    sizes = [
        part.num_embeddings
        for part in whole.modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag)
    ]
    ids = torch.randint(1, max(2, min(sizes, default=2)), shape)
    return ids * (torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1)))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _strip(message: Any) -> None:
    """The exporter notes stack traces, with this machine's paths and lines of its code."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                _strip(part)


def _translated(whole: WholePredictor, example: Tensor, labels: list[str]) -> bytes:
    program = torch.onnx.export(
        whole,
        (example,),
        input_names=[INPUT],
        output_names=[whole.output],
        dynamic_shapes=({0: torch.export.Dim("rows")},),
        dynamo=True,
        verbose=False,
    )
    assert program
    model = program.model_proto
    _strip(model)
    model.metadata_props.add(key="labels", value=json.dumps(labels, ensure_ascii=False))
    return model.SerializeToString()


def convert(export: Export) -> bytes:
    runtime, whole, preprocessing = (
        import_runtime(),
        WholePredictor(export).eval(),
        export.about["preprocessing"],
    )
    refusal = f"The model {' + '.join(export.about['models'])} cannot be exported as ONNX"
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    with seeded("onnx"), _quiet():
        example, *batches = (
            _made_up(whole, preprocessing, rows) for rows in (TRACED_ROWS, *CHECKED_ROWS)
        )
        try:
            with torch.no_grad():
                expected = [whole(x).numpy() for x in batches]
            content = _translated(whole, example, export.labels)
            session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            served = [session.run([whole.output], {INPUT: x.numpy()})[0] for x in batches]
        except Exception as error:
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0][:300]
            raise InputError(
                f"{refusal}: {type(cause).__name__}: {reason} Export it without --onnx."
            ) from error
    allowed = np.ptp(export.task.in_units(np.array([0, TOLERANCE])))
    for ours, theirs in zip(expected, served):
        rounding = 1e-14 if whole.needs_doubles else 1e-6
        alike = ours.shape == theirs.shape and np.allclose(
            theirs, ours, rtol=rounding, atol=allowed, equal_nan=True
        )
        if not alike or np.isnan(ours).all():
            raise InputError(
                f"{refusal}: on a batch of {len(ours)}, onnxruntime's outputs differ from torch's."
                " Export it without --onnx."
            )
    return content
