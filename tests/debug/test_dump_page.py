"""The page of a dump. Tests that take `visit` drive Chromium or Chrome, and are skipped where neither is on PATH."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fusion_backend import explain
from fusion_backend.debug.dump.page import write_index

playwright = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = playwright.expect, playwright.sync_playwright

AWKWARD = ["<script>", "</script><img src=x>", 'a"b', "<!--<script>", "__proto__", "${data}", "层é\u2028😀", "a\ud800b"]


def node(op, *inputs, **fields):
    plain = {"kind": "call", "value": "float32[8, 4]", "source": "", "line": "", "module": "", "match": None}
    return {"op": op, "inputs": list(inputs), "misses": [], **plain, **fields}


def match(**fields):
    return {"family": "linear", "source": "model.py:7", "summary": "4 to 4", "applied": True, "reason": "", **fields}


def chain(ops):
    return [node("x", kind="input"), *(node(op, at) for at, op in enumerate(ops))]


def write_graph(folder, before, after=None, *, name="0000-forward", captured=None, code="pass\n", **fields):
    graph = folder / name
    (graph / "kernels").mkdir(parents=True)
    (graph / "kernels/chain.cu").write_text("__global__ void chain() {}\n")
    stages = {"captured": captured or before, "normalised": before, "rewritten": after or before}
    named = {stage: [{"name": f"n{at}", **each} for at, each in enumerate(nodes)] for stage, nodes in stages.items()}
    (graph / "nodes.json").write_text(json.dumps(named))
    for stage in stages:
        (graph / f"{stage}.py").write_text(f"# {stage}\n{code}", encoding="utf-8", errors="backslashreplace")
    left = [{"op": "sin", "source": "model.py:9", "nodes": 1, "traffic": 2500}]
    report = {
        **{"version": 1, "function": "forward", "compile_id": "0/0", "rank": None, "process": 1, "time": "2026-01-01"},
        **{"matches": [], "misses": [], "skipped": [], "kernels": ["kernels/chain.cu"]},
        "coverage": {"nodes": 4, "fused_nodes": 3, "traffic": 4000, "fused_traffic": 1500, "left": left},
        **fields,
    }
    (graph / "report.json").write_text(json.dumps(report))
    return graph


def write_layers(folder, depth=60, declined=None):
    """`depth` times linear, relu and norm, whose first two fuse except in layer `declined`; then a near miss."""
    before, after = chain([]), chain([])
    for layer in range(depth):
        where = {"module": f"layers.{layer}.fc", "source": "model.py:7", "line": "x = layer(x)"}
        for nodes in before, after:
            at = len(nodes)
            fused = nodes is after and layer != declined
            nodes.append(node(f"weight{layer}", kind="parameter"))
            nodes.append(node("fusion.linear" if fused else "aten.linear", at - 1, at, match=layer, **where))
            if not fused:
                nodes.append(node("aten.relu", at + 1, match=layer, **where))
            nodes.append(node("aten.norm", len(nodes) - 1, at - 1))
    for nodes in before, after:
        nodes.append(node("aten.sin", len(nodes) - 1, source="model.py:9", misses=[0]))
        nodes.append(node("output", len(nodes) - 1, kind="output"))
    matches = [match(applied=False, reason="too wide") if layer == declined else match() for layer in range(depth)]
    misses = [{"family": "vae", "source": "model.py:9", "reason": "the mean is used elsewhere"}]
    write_graph(folder, before, after, captured=chain(["torch.captured"]), matches=matches, misses=misses)


def tangle(size):
    """Nothing repeats, and edges are of any length."""
    rng = random.Random(0)
    return chain([]) + [node(f"aten.op{at}", at, rng.randint(0, at)) for at in range(size)]


def embedded(folder, kind):
    page = (folder / "index.html").read_text(encoding="utf-8")
    return [json.loads(data) for data in re.findall(f'class="{kind}">(.*?)</script>', page)]


def test_graphs_are_listed_in_order_without_those_being_written(tmp_path):
    for name in "0001-b", ".0002-c", "0000-a":
        write_graph(tmp_path, chain([]), name=name)
    write_index(tmp_path)
    assert [entry["name"] for entry in embedded(tmp_path, "entry")] == ["0000-a", "0001-b"]
    assert len(embedded(tmp_path, "cuda")) == 1


@pytest.mark.parametrize(
    ("file", "content", "error"),
    [
        ("report.json", '{"version": 2}', "has version 2"),
        ("report.json", '{"vers', "JSONDecodeError"),
        ("report.json", "[]", "TypeError"),
        ("nodes.json", "NaN", "ValueError"),
        ("kernels/chain.cu", None, "chain.cu"),
    ],
)
def test_an_unreadable_graph_spares_the_others(tmp_path, file, content, error):
    path = write_graph(tmp_path, chain([]), name="0000-bad") / file
    path.write_text(content) if content else path.unlink()
    write_graph(tmp_path, chain([]), name="0001-good")
    write_index(tmp_path)
    bad, good = embedded(tmp_path, "entry")
    assert error in bad["error"]
    assert "error" not in good
    assert [body is None for body in embedded(tmp_path, "body")] == [True, False]


def test_writers_at_the_same_time_lose_no_graph(tmp_path):
    def dump(rank):
        write_graph(tmp_path, chain(["aten.sin"] * 200), name=f".{rank}").rename(tmp_path / str(rank))
        write_index(tmp_path)
        assert str(rank) in [entry["name"] for entry in embedded(tmp_path, "entry")]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(dump, range(8)))
    assert len(embedded(tmp_path, "entry")) == 8


def test_users_text_adds_no_markup(tmp_path):
    write_graph(tmp_path, chain(AWKWARD))
    write_index(tmp_path)
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert page.count("<script") == page.count("</script") == 4
    assert "<!--" not in page
    assert [each["op"] for each in embedded(tmp_path, "body")[0]["nodes"]["captured"][1:]] == AWKWARD


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of `tmp_path`. An error, a breach of the page's policy or a request fails the test."""
    index = (tmp_path / "index.html").as_uri()
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url == index or problems.append(request.url))

    def visit(write=True):
        if write:
            write_index(tmp_path)
        page.goto(index)
        return page

    yield visit
    page.close()
    assert not problems


def test_repeats_fold_and_unfold(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    folded = ["x", "linear", "relu", "norm", "sin", "output"]
    expect(page.locator("#before .node b")).to_have_text(folded)
    expect(page.locator("#after .node b")).to_have_text(["x", "fusion.linear", "norm", "sin", "output"])
    expect(page.locator(".times")).to_have_text(["× 60", "× 60"])  # noqa: RUF001
    page.click("#before .times")
    page.locator("#before .node", has_text="relu").nth(3).click()
    expect(page.locator("#details")).to_contain_text("layers.3.fc")
    page.click("#before .times")
    expect(page.locator("#before .node b")).to_have_text(folded)
    expect(page.locator("#details")).to_contain_text("layers.0.fc")


def test_no_fold_hides_a_layer_that_was_not_fused(tmp_path, visit):
    write_layers(tmp_path, depth=20, declined=5)
    page = visit()
    expect(page.locator("#before .times")).to_have_text([re.compile(" 5$"), re.compile(" 14$")])
    page.locator("#before .node.declined").first.click()
    expect(page.locator("#details")).to_contain_text("too wide")
    expect(page.locator("#after .node.related.declined")).to_have_count(2)


def test_a_click_shows_the_node_and_its_match_on_the_other_side(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    page.locator("#before .node", has_text="linear").click()
    for fact in "float32[8, 4]", "layers.0.fc", "model.py:7", "x = layer(x)", "linear: fused", "4 to 4":
        expect(page.locator("#details")).to_contain_text(fact)
    expect(page.locator(".related b")).to_have_text(["linear", "relu", "fusion.linear"])
    page.click("#after .node:has(.miss)")
    expect(page.locator("#details")).to_contain_text("the mean is used elsewhere")
    expect(page.locator(".related b")).to_have_text(["sin", "sin"])


def test_the_report_leads_to_the_nodes(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    expect(page.locator(".share b")).to_have_text(["75%", "38%"])
    matches, misses, left = page.locator("#report .row").all()
    for row in misses, left:
        page.keyboard.press("Escape")
        row.click()
        expect(page.locator(".related b")).to_have_text(["sin", "sin"])
    for layer in range(2):
        matches.click()
        expect(page.locator("#details")).to_contain_text(f"layers.{layer}.fc")


def test_the_keyboard_finds_steps_and_folds(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    page.keyboard.type("/layers.41. linear\n")
    expect(page.locator("#details")).to_contain_text("layers.41.fc")
    expect(page.locator("#before [aria-selected=true]")).to_be_in_viewport()
    expect(page.locator("#after .related")).to_be_in_viewport()
    page.focus("#before")
    for key, op in ("ArrowDown", "aten.relu"), ("Enter", "aten.relu"), ("ArrowUp", "aten.linear"), ("End", "output"):
        page.keyboard.press(key)
        expect(page.locator("#details h3")).to_have_text(op)
    expect(page.locator("#before .node")).to_have_count(6)


def test_each_stage_and_its_code_can_be_shown(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    page.click("#stages >> text=captured")
    expect(page.locator("#before .node b")).to_have_text(["x", "torch.captured"])
    page.click("#views >> text=Code")
    expect(page.locator("#before-code")).to_contain_text("# captured")
    expect(page.locator("#after-code")).to_contain_text("# rewritten")
    page.click("#views >> text=CUDA")
    expect(page.get_by_text("__global__ void chain")).to_be_visible()


def test_the_chooser_passes_unreadable_graphs_and_survives_a_reload(tmp_path, visit):
    write_graph(tmp_path, chain([]), name="0000-newer", version=2)
    write_graph(tmp_path, [node("aten.sin", 99)], name="0001-malformed")
    write_graph(tmp_path, chain(["aten.cos"]), name="0002-forward", compile_id="0/1", rank=0)
    page = visit()
    expect(page.locator("#problem")).to_contain_text("has version 2")
    page.select_option("#chooser", index=1)
    expect(page.locator("#problem")).to_contain_text("0001-malformed is unreadable")
    page.select_option("#chooser", label="0002-forward · compile 0/1 · rank 0 · 75% of 4 nodes fused")
    expect(page.locator("#before .node b")).to_have_text(["x", "cos"])
    page.reload()
    expect(page.locator("#before .node b")).to_have_text(["x", "cos"])


def test_a_large_graph_is_drawn_only_near_the_viewport(tmp_path, visit):
    write_graph(tmp_path, tangle(5000))
    page = visit()
    page.eval_on_selector("#after", "pane => pane.scrollTop = pane.scrollHeight")
    expect(page.locator("#after .node", has_text="op4999")).to_be_in_viewport()
    assert page.locator("*").count() < 1000


def test_users_text_stays_text(tmp_path, visit):
    nodes = [node(text, name=text, module=text, source=text, line=text, match=at) for at, text in enumerate(AWKWARD)]
    matches = [match(family=text, source=text, summary=text) for text in AWKWARD]
    for each in nodes:
        each["reason"] = each["op"]
    breaks = [dict.fromkeys(("source", "reason", "cure"), text) for text in AWKWARD]
    texts = {"function": AWKWARD[1], "skipped": AWKWARD, "graph_breaks": breaks, "code": "\n".join(AWKWARD)}
    (write_graph(tmp_path, nodes, matches=matches, **texts) / "programs.txt").write_text(f"# match 0\n{AWKWARD[1]}\n")
    page = visit()
    for at, text in enumerate(AWKWARD):
        page.locator("#report .row").nth(at).click()
        # Compared as JSON, in which a lone surrogate survives the way out of the browser.
        shown = "all => JSON.stringify(all.map(each => each.textContent))"
        places = f"#details :is(h3, code), [aria-selected=true] b, #legend > :nth-child({at + 1})"
        assert json.loads(page.eval_on_selector_all(places, shown)) == [text] * 4
    page.click("#views >> text=Code")
    expect(page.locator("#after-code")).to_contain_text(AWKWARD[1])
    page.click("#views >> text=IR")
    expect(page.locator("#programs pre")).to_have_text(AWKWARD[1])
    expect(page.locator("img")).to_have_count(0)


def test_a_compiled_models_odd_module_names_stay_text(tmp_path, visit):
    names = ["<script>", 'a"b']
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    model.append(nn.MaxPool1d(2))
    options = {"dump": tmp_path, "fuse": "always", "remainder": "eager"}
    torch.compile(model, backend="fusion", options=options)(torch.randn(4, 8))
    page = visit(write=False)
    for name, linear in zip(names, page.locator("#before .node.fused", has_text="linear").all(), strict=True):
        linear.click()
        expect(page.locator("#details dt:text-is('Module') + dd")).to_have_text(f"{name}.0")
        expect(page.locator("#after .related", has_text="fusion.linear")).to_have_count(1)
    page.click("#views >> text=Code")
    expect(page.locator("#after-code mark")).to_contain_text("fusion.")
    page.locator("#report .row", has_text="max_pool1d").last.click()
    expect(page.locator(".related b")).to_have_text(["max_pool1d", "max_pool1d"])


def dump_of(function, folder, *inputs):
    explain(function, *inputs or [torch.randn(6, 4)], fusion_options={"fuse": "always", "dump": folder})


def test_a_models_page_says_what_is_left_dead_and_broken(tmp_path, visit):
    layer = nn.Linear(4, 4)

    def model(x):
        x.cumsum(0)
        y = layer(x).tanh().cummax(1).values
        print(end="")
        return y

    dump_of(model, tmp_path)
    page = visit(write=False)
    expect(page.locator("#report .note")).to_contain_text("Cure: print outside the model")
    texts = ["Ends at `cummax`", "no family has this op"]
    expect(page.locator("#report .row", has_text="cummax")).to_contain_text(texts)
    expect(page.locator("#before .dead b")).to_contain_text(["cumsum"])
    for stage in "captured", "normalised":
        page.click(f"#stages >> text={stage}")
        page.locator("#before .node", has_text="cummax").click()
        expect(page.locator("#details")).to_contain_text("no family has this op")
    page.locator("#before .node", has_text="linear").click()
    expect(page.locator("#details dt:text-is('Arguments') + dd")).to_have_text("x, layer.weight, layer.bias")
    expect(page.locator("#details dt:text-is('Parameters') + dd")).to_contain_text("layer.weight")
    page.click("text=Show its IR")
    expect(page.locator("#programs .current")).to_contain_text("matmul(v1, v0)")
    page.click("#views >> text=Code")
    expect(page.locator("#before-code mark")).to_contain_text("aten.linear(x, layer.weight, layer.bias)")


def test_a_search_puts_the_op_first_and_covers_all_graphs(tmp_path, visit):
    line = {"line": "y = x.sin().sort()"}
    write_graph(tmp_path, [*chain([]), node("aten.sin", 0, **line), node("aten.argsort", 1)], name="0000-a")
    write_graph(tmp_path, chain([]), name="0001-unreadable", version=2)
    write_graph(tmp_path, chain(["aten.sort"]), name="0002-b")
    page = visit()
    page.keyboard.type("/sort\n")
    ops = [f"aten.{op}" for op in ("sort", "argsort", "sin") for side in ("before", "after")]
    expect(page.locator("#results .row b")).to_have_text(ops)
    expect(page.locator("#chooser")).to_have_value(re.compile("0002-b"))
    expect(page.locator("#before [aria-selected=true] b")).to_have_text("sort")
    page.locator("#results .row").last.click()
    expect(page.locator("#after [aria-selected=true] b")).to_have_text("sin")


@pytest.mark.parametrize("origins", [True, False], ids=["today's dump", "one without origins"])
def test_the_selection_survives_a_change_of_stage(tmp_path, visit, origins):
    first, second = nn.Linear(4, 5), nn.Linear(5, 6)
    dump_of(lambda x: second(first(x).tanh()).tanh()[1:, 2:], tmp_path)
    if not origins:
        path = next(tmp_path.glob("*/nodes.json"))
        path.write_text(re.sub(r', "origin": \w+', "", path.read_text()))
    page = visit()
    for op, place, captured in ("tanh", 1, "Tensor.tanh"), ("slice", 0, "getitem"):
        page.locator("#before .node", has_text=op).nth(place).click()
        name, value = page.locator("#details dd").all_text_contents()[:2]
        page.click("#stages >> text=captured")
        if origins or op == "tanh":
            expect(page.locator("#before [aria-selected=true] b")).to_have_text(captured)
        if op == "tanh":
            expect(page.locator("#details dd").nth(1)).to_have_text(value)
        page.click("#stages >> text=normalised")
        expect(page.locator("#details dd").first).to_have_text(name)


def repeated(step, times=6):
    """`step(repeat, at)` gives the nodes of a repeat, the first of which has position `at`."""
    nodes = chain(["aten.exp"])
    for repeat in range(times):
        nodes += step(repeat, len(nodes))
    return nodes


STEPS = {
    "equal": lambda i, at: [node("aten.mul", at - 1, arguments=f"n{at - 1}, 2")],
    "each step's slice": lambda i, at: [node("aten.select", 0, arguments=f"n0, 0, {i}"), node("aten.add", at - 1, at)],
    "other constants": lambda i, at: [node("aten.mul", at - 1, arguments=f"n{at - 1}, {i}")],
    "other lines": lambda i, at: [node("aten.sin", at - 1, source=f"model.py:{i}", line="x = x.sin()")],
    "other wiring": lambda i, at: [node("aten.sin", at - 1), node("aten.cos", at - (i in (0, 3, 4)))],
}


def test_only_equal_code_folds(tmp_path, visit):
    for at, step in enumerate(STEPS.values()):
        write_graph(tmp_path, repeated(step), name=f"{at:04}-forward")
    page = visit()
    for at, name in enumerate(STEPS):
        page.select_option("#chooser", index=at)
        expect(page).to_have_title(re.compile(f"^{at:04}"))
        expect(page.locator("#before .times"), name).to_have_count(int(not name.startswith("other")))


def test_one_repeat_opens_alone(tmp_path, visit):
    write_layers(tmp_path)
    page = visit()
    page.select_option("#before .repeats", label="8 · layers.7.fc")
    expect(page.locator("#before .times")).to_have_text([re.compile(" 7$"), "8 of 60", re.compile(" 52$")])
    page.locator("#before .node", has_text="relu").nth(2).click()
    expect(page.locator("#details")).to_contain_text("layers.8.fc")
    page.keyboard.press("Shift+Enter")
    expect(page.locator("#before .times").nth(1)).to_have_text("9 of 60")
    page.keyboard.type("/layers.41. linear\n")
    expect(page.locator("#before .times").nth(1)).to_have_text("42 of 60")
    page.locator("#before .times").nth(1).click()
    expect(page.locator("#before .node")).to_have_count(6)
