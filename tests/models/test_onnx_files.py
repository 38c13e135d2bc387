"""ONNX files as other people export them."""

import sys

import numpy as np
import pytest
import torch
from linear_rule import BIAS, EPS, ROBUST, SHAPE, WEIGHT, X, Y, assert_exact, evaluate
from PIL import Image

import toughen
from toughen import ToughenError

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from onnx import numpy_helper, parser  # noqa: E402

CONSTANTS = {
    "weight": WEIGHT.numpy(),
    "bias": BIAS.numpy(),
    "kernel": WEIGHT.view(4, *SHAPE).numpy(),
    "other": WEIGHT.flip(0).numpy(),
    "levels": np.float32(255),
    "sharpness": np.float32(500),
    "one_row": np.array([1, -1]),
    "four_rows": np.array([4, 90]),
    "first": np.array([0]),
    "ones": np.ones(3, np.float32),
    "zeros": np.zeros(3, np.float32),
    "extra_row": np.zeros((1, 1), np.float32),
}
HEAD = "y = Gemm <transB = 1> (flat, weight, bias)"
PLAIN = f"(float[n, 3, 6, 5] x) => (float[n, 4] y) {{ flat = Flatten(x) {HEAD} }}"


@pytest.fixture
def write(tmp_path):
    """A function that writes a graph, given in ONNX's own text format, with those of `CONSTANTS` that it names."""

    def write(graph, functions="", **saving):
        header = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1, "mine": 1]>'
        model = parser.parse_model(f"{header} classifier {graph} {functions}")
        used = {name for node in model.graph.node for name in node.input}
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(CONSTANTS[name]), name) for name in CONSTANTS if name in used
        )
        onnx.save(model, tmp_path / "model.onnx", **saving)
        return tmp_path / "model.onnx"

    return write


GRAPHS = {
    "plain": PLAIN,
    "open sizes": PLAIN.replace("n, 3, 6, 5", "n, c, h, w"),
    "a batch of one": f"(float[1, 3, 6, 5] x) => (float[1, 4] y) {{ flat = Reshape(x, one_row) {HEAD} }}",
    "a batch of four": f"(float[4, 3, 6, 5] x) => (float[4, 4] y) {{ flat = Reshape(x, four_rows) {HEAD} }}",
    "a batch of one that a constant fixes": """(float[1, 3, 6, 5] x) => (float[1, 4] p) {
        row = Reshape(x, one_row) longer = Concat <axis = 1> (row, extra_row)
        end = Constant <value_ints = [90]> () axis = Constant <value_ints = [1]> ()
        flat = Slice(longer, first, end, axis) y = Gemm <transB = 1> (flat, weight, bias) p = Softmax(y) }""",
    "no batch axis": "(float[3, 6, 5] x) => (float[4] z) { flat = Reshape(x, one_row) "
    + HEAD
    + " z = Squeeze(y, first) }",
    "nodes out of order": f"(float[n, 3, 6, 5] x) => (float[n, 4] y) {{ {HEAD} flat = Flatten(x) }}",
    "flat rows": f"(float[n, 90] flat) => (float[n, 4] y) {{ {HEAD} }}",
    "NHWC and uint8": f"""(uint8[n, 6, 5, 3] x) => (float[n, 4] y) {{
        bytes = Transpose <perm = [0, 3, 1, 2]> (x) floats = Cast <to = 1> (bytes) pixels = Div(floats, levels)
        flat = Flatten(pixels) {HEAD} }}""",
    "saturated probabilities": f"""(float[n, 3, 6, 5] x) => (float[n, 4] p) {{
        flat = Flatten(x) {HEAD} sharp = Mul(y, sharpness) p = Softmax(sharp) }}""",
    "a map of 1x1": "(float[n, 3, 6, 5] x) => (float[n, 4, 1, 1] y) { y = Conv(x, kernel, bias) }",
    "several outputs": f"""(float[n, 3, 6, 5] x) => (int64[n, 1] label, float[n, 90] flat, float[n, 4] y) {{
        flat = Flatten(x) {HEAD} label = ArgMax <axis = 1> (y) }}""",
    "BatchNorm": f"""(float[n, 3, 6, 5] x) => (float[n, 4] y) {{
        same = BatchNormalization <epsilon = 1e-12, training_mode = 0> (x, ones, zeros, zeros, ones)
        flat = Flatten(same) {HEAD} }}""",
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_white_box_attacks_give_the_exact_figure(write, graph):
    result = evaluate(write(GRAPHS[graph]))
    assert_exact(result)
    assert "no-gradient" not in result.warning_codes


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_quantised_graphs_get_gradients(write, kind):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter([{"x": X.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    file = write(PLAIN)
    if kind == "static":
        quantization.quantize_static(file, file, Images())
    else:
        quantization.quantize_dynamic(file, file)
    assert any("Quantize" in node.op_type for node in onnx.load(file).graph.node)
    result = evaluate(file)
    assert "no-gradient" not in result.warning_codes
    assert (result.robust != ROBUST).sum() <= 4


@pytest.mark.parametrize("takes_floats", [True, False])
def test_half_precision_graphs_get_gradients(write, takes_floats):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    file = write(PLAIN)
    onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=takes_floats), file)
    result = evaluate(file)
    assert "no-gradient" not in result.warning_codes
    assert (result.robust != ROBUST).sum() <= 1


def test_external_data(write):
    file = write(PLAIN, save_as_external_data=True, location="model.data", size_threshold=0)
    assert_exact(evaluate(file))
    file.with_suffix(".data").unlink()
    with pytest.raises(ToughenError, match="external data beside it"):
        evaluate(file)


def test_verdicts_come_from_onnxruntime(write, monkeypatch):
    run = onnxruntime.InferenceSession.run

    def prefer_class_0_on_the_test_images(session, names, inputs):
        (scores,) = run(session, names, inputs)
        is_test_image = (
            torch.cdist(torch.tensor(inputs["x"]).flatten(1), X.flatten(1), p=torch.inf) < 2 * EPS
        ).any(1)
        scores[is_test_image.numpy(), 0] += 1000
        return [scores]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", prefer_class_0_on_the_test_images)
    result = evaluate(write(PLAIN))
    assert torch.equal(result.clean, Y == 0)
    assert torch.equal(result.robust, Y == 0)


def test_a_graph_without_a_torch_copy_gets_square(write):
    graph = """(float[n, 3, 6, 5] x) => (float[n, 4] y) {
        flat = Flatten(x) product = com.microsoft.FusedMatMul <transB = 1> (flat, weight)
        y = Add(product, bias) }"""

    def square_mask(model, x, y, threat):
        return x

    # At the larger radius below, the cascade's random starts would break every image before Square runs.
    assert "square" in evaluate(write(graph), attacks="cascade", eps=0.03).broken_by
    for attacks in ("pgd-3", square_mask, "fgsm,square-1:target=0"):
        result = evaluate(write(graph), attacks=attacks, eps=0.2)
        (warning,) = (warning for warning in result.warnings if warning.code == "no-gradient")
        assert "FusedMatMul" in warning
        assert "square" in result.broken_by
        assert result.robust_accuracy == 0


def test_a_copy_that_disagrees_is_not_used(write, monkeypatch):
    monkeypatch.setattr("onnx2pytorch.operations.Flatten.forward", lambda _, x: x.flatten(1).flip(1))
    result = evaluate(write(PLAIN), attacks="square-20")
    assert result.clean_accuracy == 1
    assert any("differs" in warning for warning in result.warnings)


def test_the_name_of_a_function_never_reaches_torch(write, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_: pytest.fail("torch.load was called"))
    function = '<domain: "mine", opset_import: ["": 18]> Load (a) => (b) { b = Flatten(a) }'
    assert_exact(evaluate(write(PLAIN.replace("Flatten", "mine.Load"), function)))


def test_one_of_two_heads_is_named_after_the_file(write):
    file = write(f"""(float[n, 3, 6, 5] x) => (float[n, 4] colour, float[n, 4] y) {{
        flat = Flatten(x) {HEAD} colour = Gemm <transB = 1> (flat, other, bias) }}""")
    with pytest.raises(ToughenError, match="outputs colour, y could each"):
        evaluate(file)
    assert_exact(evaluate(f"{file}:y"))
    with pytest.raises(ToughenError, match="Unknown output 'shape'"):
        evaluate(f"{file}:shape")


def test_a_normalisation_goes_in_front(write):
    graph = f"(float[n, 3, 6, 5] x) => (float[n, 4] y) {{ p = Div(x, levels) flat = Flatten(p) {HEAD} }}"
    assert_exact(evaluate(write(graph), mean=0, std=1 / 255))


def test_image_files_get_the_size_of_the_input(write, tmp_path):
    for number, image in enumerate(X[:6]):
        large = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(large).save(tmp_path / f"{number}.png")
    Image.new("L", (40, 30), 90).save(tmp_path / "grey.png")
    predictions = toughen.predict(write(GRAPHS["NHWC and uint8"]), tmp_path, progress=False)
    grey = (90 / 255 * WEIGHT.sum(1) + BIAS).argmax()
    assert [prediction.label for prediction in predictions] == [*Y[:6].tolist(), grey]


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (PLAIN, {"image_size": 8}, "takes 3x6x5 images, but these are 3x8x8"),
        (GRAPHS["open sizes"], {"image_size": 8}, "fails on 3x8x8 images"),
        (
            "(float[n, 90] x, float[n, 90] mask) => (float[n, 90] y) { y = Mul(x, mask) }",
            {},
            r"2 inputs \(x, mask\)",
        ),
        ("(int64[n, 90] x) => (float[n, 90] y) { y = Cast <to = 1> (x) }", {}, "takes tensor.int64"),
        (PLAIN, {"weights": "w.pt"}, "drop --weights"),
    ],
)
def test_mistakes(write, graph, options, message):
    with pytest.raises(ToughenError, match=message):
        evaluate(write(graph), **options)


def test_files_that_are_no_model(write):
    file = write(PLAIN)
    for content, message in [
        (file.read_bytes()[:500], "onnxruntime cannot load"),
        (b"", "onnxruntime cannot load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ToughenError, match=message):
            evaluate(file)


def test_a_python_without_onnxruntime_is_named(write, monkeypatch):
    file = write(PLAIN)
    monkeypatch.setattr("toughen.models.files.onnx_graph.find_spec", lambda _: None)
    monkeypatch.setattr(sys, "version_info", (3, 15))
    with pytest.raises(ToughenError, match=r"ONNX needs Python 3\.14"):
        evaluate(file)
