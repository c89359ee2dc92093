// Holds what is chosen and selected, and connects the controls, the two panes and the sidebar.

const embedded = (kind, index) => JSON.parse(document.querySelectorAll(`script.${kind}`)[index].textContent);
const radio = (name, value) => document.querySelector(`[name=${name}]${value ? `[value=${value}]` : ":checked"}`);

const entries = [...document.querySelectorAll("script.entry")].map((script) => JSON.parse(script.textContent));
const before = new Pane(byId("before"), pick);
const after = new Pane(byId("after"), pick);
let graph; // {report, nodes, code, kernels}, and the stages shown so far
let selected;

function label({ name, report }) {
  if (!report?.coverage) return joined(name, "unreadable");
  const { compile_id: id, rank, coverage } = report;
  const share = `${percent(coverage.fused_nodes, coverage.nodes)} of ${count(coverage.nodes, "node")} fused`;
  const title = name.includes(report.function) ? name : joined(name, report.function);
  return joined(title, id && `compile ${id}`, rank !== null && `rank ${rank}`, share);
}

function complain(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = !message;
  byId("main").hidden = Boolean(message);
  byId("views").disabled = byId("search").disabled = Boolean(message);
}

function openGraph(index) {
  const { name, report, error } = entries[index];
  byId("chooser").selectedIndex = index;
  document.title = joined(name, "fusion-backend");
  complain(error ? `${name} is unreadable. ${error}` : "");
  if (error) return;
  try {
    graph = { ...embedded("body", index), report, stages: {} };
    selected = null;
    byId("legend").replaceChildren(...legend(report));
    byId("report").replaceChildren(...reportView(report, goTo));
    byId("kernels").replaceChildren(...report.kernels.map((path) => element("option", path)));
    byId("kernels").hidden = !report.kernels.length;
    loadPane(after, "rewritten");
    showStage();
  } catch (failure) {
    complain(`${name} is unreadable. ${failure}`); // valid JSON of the wrong shape
  }
}

function loadPane(pane, name) {
  const stage = (graph.stages[name] ??= new Stage(graph.nodes[name], graph.report));
  pane.load(stage);
  byId(`${pane.root.id}-count`).textContent = count(stage.nodes.filter((node) => node.kind === "call").length, "op");
}

function showStage() {
  const old = before.stage?.nodes.includes(selected) ? selected : null;
  loadPane(before, radio("stage").value);
  search();
  select(old ? counterparts(old, before.stage)[0] : selected);
  showView();
}

function showView() {
  const view = radio("view").value;
  for (const part of document.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.includes(view);
  if (view === "code") {
    showCode("before-code", graph.code[radio("stage").value], before.current);
    showCode("after-code", graph.code.rewritten, after.current);
  } else if (view === "cuda") {
    const source = graph.kernels[byId("kernels").selectedIndex];
    showCode("cuda-code", source === undefined ? "// This graph has no CUDA source." : embedded("cuda", source));
  }
}

/** Marks the line that defines `node`, if there is one, and scrolls to it. */
function showCode(id, text, node) {
  const lines = text.trimEnd().split("\n");
  const at = node ? lines.findIndex((line) => /^\s+([^\s:]+)(:| =)/.exec(line)?.[1] === node.name) : -1;
  const mark = element("mark", lines[at]);
  const parts = at < 0 ? [text] : [lines.slice(0, at).join("\n"), "\n", mark, "\n", lines.slice(at + 1).join("\n")];
  const numbers = lines.map((_, index) => index + 1).join("\n");
  byId(id).replaceChildren(element("pre.numbers", numbers), element("pre", ...parts));
  byId(id).scrollTo(0, mark.offsetTop - byId(id).clientHeight / 3);
}

/** The nodes of `stage` that stand for `node`: its match, its near miss, or the same op. The most alike come first. */
function counterparts(node, stage) {
  const fromSameLine = (other) => node.source && other.source === node.source && other.module === node.module;
  const sameOp = (other) => other.op === node.op && other.source === node.source && other.module === node.module;
  const tests = [
    (other) => node.match !== null && other.match === node.match,
    (other) => other.misses.some((index) => node.misses.includes(index)),
    (other) => sameOp(other) && other.name === node.name,
    sameOp,
    fromSameLine,
  ];
  const rank = (other) => (sameOp(other) ? 2 + (other.name === node.name) : Number(isFusedOp(other)));
  const found = tests.map((test) => stage.nodes.filter(test)).find((nodes) => nodes.length) ?? [];
  return found.sort((a, b) => rank(b) - rank(a));
}

/** Selects `node`, or nothing. Both panes highlight the nodes that pass `test`, or else the node's counterparts. */
function select(node, test) {
  selected = node;
  for (const pane of [before, after]) {
    const { nodes } = pane.stage;
    const related = test ? nodes.filter(test) : node ? counterparts(node, pane.stage) : [];
    pane.highlight(related, nodes.includes(node) ? node : null);
  }
  const hadFocus = byId("details").contains(document.activeElement);
  byId("details").replaceChildren(...detailsView(node, graph.report, pick));
  byId("details").scrollTop = 0;
  if (hadFocus) byId("details").querySelector("button")?.focus({ preventScroll: true });
}

function pick(node, test) {
  radio("view", "graph").checked = true;
  showView();
  select(node, test);
}

/** The report speaks of the normalised graph, so some of its ops are not in the captured one. */
function goTo(test) {
  const first = () => before.stage.nodes.find(test) ?? after.stage.nodes.find(test);
  if (!first()) radio("stage", "normalised").click();
  pick(first(), test);
}

function search() {
  const query = byId("search").value.trim();
  byId("results").hidden = !query;
  byId("report").hidden = Boolean(query);
  const stages = { Before: before.stage, After: after.stage };
  byId("results").replaceChildren(...(query ? resultsView(query, stages, pick) : []));
}

// The address names the chosen graph, so that a reload, which brings the newer graphs, stays on it.
const addressed = () => Math.max(0, entries.findIndex((_, index) => location.hash === `#${index}`));

byId("chooser").append(...entries.map((entry) => element("option", label(entry))));
byId("chooser").onchange = ({ target }) => location.replace(`#${target.selectedIndex}`);
window.onhashchange = () => openGraph(addressed());
byId("stages").onchange = showStage;
byId("views").onchange = byId("kernels").onchange = showView;
byId("search").oninput = search;
byId("search").onkeydown = (event) => {
  const first = byId("results").querySelector("button");
  if (event.key !== "Enter" || !first) return;
  event.preventDefault();
  first.focus();
  first.click();
};
document.onkeydown = (event) => {
  if (event.target === byId("search") || byId("main").hidden) return;
  if (event.key === "Escape") select(null);
  if (event.key === "/") {
    event.preventDefault();
    byId("search").focus();
    byId("search").select();
  }
};

if (entries.length) openGraph(addressed());
else complain("No graph has been dumped to this folder yet.");
