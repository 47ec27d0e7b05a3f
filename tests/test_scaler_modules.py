"""A scaler as a layer of a model: stored, cast, differentiated, compiled and exported."""

import copy
import io
import pickle
from pathlib import Path

import onnxruntime
import pandas
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.scaler_cases import assert_near, assert_same_state, each_scaler, table, textbook
from torchnorm import scalers
from torchnorm.scalers import MinMaxScaler, StandardScaler, Whitening
from torchnorm.scalers.checkpoint import LoadPlanner


def model_of(scaler):
    return nn.Sequential(scaler, nn.Linear(5, 2))


@each_scaler
def test_a_stored_fit_loads_into_a_new_model_and_goes_on(make):
    x, file = table(), io.BytesIO()
    first, second = model_of(make().fit(x[:120])), model_of(make())
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(second(x), first(x))
    assert_near(second[0].partial_fit(x[120:])(x), textbook(first[0], x))


@each_scaler
def test_copies_and_unfitted_states(make):
    x = table()
    scaler = make().fit(x)
    for twin in (copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))):
        assert torch.equal(twin(x), scaler(x))
    with torch.device("meta"):
        late = make()
    late.load_state_dict(scaler.state_dict(), assign=True)
    assert torch.equal(late(x), scaler(x))
    scaler.load_state_dict(make().state_dict())
    assert not scaler.is_fitted


RELEASED = Path(__file__).with_name("released")


def test_a_pickle_of_version_1_still_opens_and_goes_on():
    sample = torch.load(RELEASED / "scalers-v1-pickled.pt", weights_only=False)
    x = sample["x"]
    for scaler, output, after_more in sample["fitted"]:
        assert_near(scaler(x), output)
        twin = type(scaler)(**scaler.get_params())
        twin.load_state_dict(scaler.state_dict())
        assert_near(twin.partial_fit(x[20:])(x), after_more)
    assert not sample["unfitted"].is_fitted and sample["unfitted"].fit(x).n_features_in_ == 4


def test_version_1_still_opens_and_goes_on():
    """The release that had version 1 wrote this file, and the outputs in it. Never replace it."""
    sample = torch.load(RELEASED / "scalers-v1.pt", weights_only=True)
    x, rows = sample["x"], sample["fitted_rows"]
    assert len(sample["fits"]) == 6
    for fit in sample["fits"]:
        assert fit["state"]["format_version"] == 1
        scaler = getattr(scalers, fit["name"])(**fit["settings"])
        scaler.load_state_dict(fit["state"])
        assert scaler.feature_names_in_ == list("abcde")
        assert_near(scaler(x), fit["output"])
        assert_near(scaler.partial_fit(x[rows:])(x), fit["output_after_more"])


@each_scaler
@pytest.mark.parametrize("fitted", [False, True])
def test_safetensors(make, fitted, tmp_path):
    first, second = model_of(make().fit(table()) if fitted else make()), model_of(make())
    safetensors.torch.save_model(first, tmp_path / "model")
    safetensors.torch.load_model(second, tmp_path / "model")
    assert_same_state(second.state_dict(), first.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stateful", [False, True])
def test_a_distributed_checkpoint_sizes_new_scalers(stateful, tmp_path):
    def build():
        return nn.Sequential(StandardScaler(), MinMaxScaler(), Whitening("pca", 0.8))

    frame = pandas.DataFrame(table().numpy(), columns=list("abcde"))
    first, second = build(), build()
    for scaler in first:
        scaler.fit(frame)
    second[1].fit(table(9, 2))
    dcp.save({"model": first.state_dict()}, checkpoint_id=tmp_path)
    state = {"model": second if stateful else second.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    if not stateful:
        second.load_state_dict(state["model"])
    assert_same_state(second.state_dict(), first.state_dict())


def test_a_fit_written_into_the_buffers_gets_the_arithmetic_it_needs():
    x = table() + 300 * torch.randn(200, 1)
    scaler, source = Whitening().fit(torch.randn(200, 5)), Whitening().fit(x)
    for target, values in zip(scaler.buffers(), source.buffers(), strict=True):
        target.detach().copy_(values)
    assert_near(scaler(x), textbook(scaler, x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s | {"format_version": torch.tensor(3)}, "upgrade torchnorm"),
        (lambda s: s | {"mean": s["mean"].half()}, "mean must be torch.float64"),
        (lambda s: s | {"matrix": s["matrix"][:, :2]}, "matrix has shape"),
        (lambda s: {k: v for k, v in s.items() if k != "std"}, "lacks std"),
        (lambda s: {}, "Missing key"),
        (lambda s: MinMaxScaler().fit(table()).state_dict(), "got a MinMaxScaler's"),
        (lambda s: Whitening("zca").fit(table()).state_dict(), "stored with method='zca'"),
    ],
)
def test_a_state_that_does_not_suit_leaves_the_earlier_fit(spoil, message):
    scaler = Whitening().fit(table())
    before = copy.deepcopy(scaler.state_dict())
    with pytest.raises(RuntimeError, match=message):
        scaler.load_state_dict(spoil(Whitening().fit(table()).state_dict()))
    assert_same_state(scaler.state_dict(), before)


@each_scaler
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_spares_the_fit(make, dtype):
    x = (table() * 1e5).long()
    model = model_of(make().fit(x))
    before = copy.deepcopy(model[0].state_dict())
    for cast in (model.to, model.type):
        assert cast(dtype)(x).dtype == dtype
        assert_same_state(model[0].state_dict(), before)
    assert_near(model[0](x), textbook(model[0], x))


@each_scaler
def test_casting_the_buffers_directly(make):
    x = table()
    first = make().fit(x)
    for scaler in (first, copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first.half()):
        for buffer in scaler.buffers():
            buffer.data = buffer.data.to(torch.bfloat16)
        assert_near(scaler(x), textbook(scaler, x))
    narrow = {name: buffer.float() for name, buffer in first.named_buffers()}
    with pytest.raises(ValueError, match=r"must be torch\.float64"):
        torch.func.functional_call(first, narrow, x)


@each_scaler
def test_moving(make):
    scaler = make().fit(table()).to("meta", torch.float16)
    assert {(b.device.type, b.dtype) for b in scaler.buffers()} == {("meta", torch.float64)}
    assert scaler(table().to("meta")).shape == (200, 5)
    assert scaler(table().numpy()).is_meta


@each_scaler
def test_autocast_does_not_narrow_the_arithmetic(make):
    x = table(20_000)
    with torch.autocast("cpu"):
        y = make().fit_transform(x)
    assert y.dtype == torch.float32
    assert_near(y, textbook(make(), x))


@each_scaler
def test_derivatives(make):
    x = table(dtype=torch.float64).requires_grad_()
    scaler = make().fit(x)
    assert not any(buffer.requires_grad for buffer in scaler.buffers())
    few = x[:3].detach().requires_grad_()
    for function in (scaler, scaler.inverse_transform):
        assert torch.autograd.gradcheck(function, few, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(lambda t, f=function: f(t).sin(), few)


@each_scaler
def test_float32_gradients_after_a_fit_in_inference_mode(make):
    x = table(20_000)
    with torch.inference_mode():
        scaler = make().fit(x)
    wide, new = x.double().requires_grad_(), x.clone().requires_grad_()
    scaler(new).sin_().sum().backward()
    scaler(wide).sin().sum().backward()
    assert_near(new.grad, torch.autograd.grad(textbook(scaler, x, wide).sin().sum(), wide)[0])
    assert_near(new.grad, wide.grad)


@each_scaler
def test_vmap_over_single_rows(make):
    x = table()
    scaler = make(channel_dim=-1).fit(x)
    assert_near(torch.vmap(scaler)(x), textbook(scaler, x))


@pytest.fixture
def chain():
    """Every scaler, and data whose mean needs more than float32 holds."""
    x = table() + 1e4
    scalers = [StandardScaler(), Whitening("pca", 4), MinMaxScaler((-1, 1), clip=True)]
    y = x
    for scaler in scalers:
        y = scaler.fit_transform(y)
    return nn.Sequential(*scalers), x


def test_compiling_in_one_graph_and_refitting(chain):
    model, x = chain
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True)
    x = (x - 0.1 * (x - x.mean(0))).requires_grad_()  # clear of the clip's corners
    for _ in range(2):
        y, expected = compiled(x), model(x)
        assert_near(y, expected)
        assert_near(*(torch.autograd.grad(t.square().sum(), x)[0] for t in (y, expected)))
        model[0].partial_fit(x + 1)


@pytest.mark.parametrize("strict", [False, True])
def test_export_needs_only_torch(chain, strict):
    model, x = chain
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (x[:8],), dynamic_shapes=batch, strict=strict)
    assert not any("torchnorm" in str(node.target) for node in program.graph.nodes)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_near(torch.export.load(file).module()(x), model(x))


def test_tracing(chain):
    model, x = chain
    assert_near(torch.jit.trace(model, x[:8])(x), model(x))
    assert_near(torch.fx.symbolic_trace(model)(x), model(x))


def test_onnx(chain):
    model, x = chain
    program = torch.onnx.export(model.eval(), (x,), dynamo=True, verbose=False)
    assert_near(program(x)[0], model(x))


@each_scaler
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(("shape", "axis"), [((5,), 1), ((3, 4, 5), 1), ((6, 3), -1)])
def test_the_tracing_onnx_exporter(make, shape, axis):
    x, file = torch.randn(40, *shape) + 1e4, io.BytesIO()
    scaler = make(channel_dim=axis).fit(x)
    names = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(scaler, (x[:8],), file, dynamo=False, **names)
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_near(torch.tensor(y), scaler(x))
