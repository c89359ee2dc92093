// Holds what is chosen and selected, and connects the controls, the two panes and the sidebar.

const embedded = (kind, index) => JSON.parse(document.querySelectorAll(`script.${kind}`)[index].textContent);
const radio = (name, value) => document.querySelector(`[name=${name}]${value ? `[value=${value}]` : ":checked"}`);

const entries = [...document.querySelectorAll("script.entry")].map((script) => JSON.parse(script.textContent));
const before = new Pane(byId("before"), pick);
const after = new Pane(byId("after"), pick);
const graphs = []; // those parsed so far: {index, report, nodes, code, programs, kernels}, and the stages shown
let opened; // the index of the chosen graph, readable or not
let graph;
let selected;
let beforeSwitch; // the node that was selected in the other stage, if none has been picked since

const graphAt = (index) => (graphs[index] ??= { ...embedded("body", index), ...entries[index], index, stages: {} });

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
  byId("chooser").selectedIndex = opened = index;
  document.title = joined(name, "fusion-backend");
  complain(error ? `${name} is unreadable. ${error}` : "");
  if (error) return;
  try {
    graph = graphAt(index);
    selected = beforeSwitch = null;
    byId("legend").replaceChildren(...legend(report));
    byId("report").replaceChildren(...reportView(report, goTo));
    byId("kernels").replaceChildren(...report.kernels.map((path) => element("option", path)));
    byId("kernels").hidden = !report.kernels.length;
    loadPane(after, "rewritten");
    showStage();
  } catch (failure) {
    entries[index].error = String(failure); // valid JSON of the wrong shape
    openGraph(index);
  }
}

function loadPane(pane, name) {
  const stage = (graph.stages[name] ??= new Stage(graph.nodes[name], graph.report));
  pane.load(stage);
  byId(`${pane.root.id}-count`).textContent = count(stage.nodes.filter((node) => node.kind === "call").length, "op");
}

function showStage() {
  const [from, back] = [before.stage, beforeSwitch];
  const old = from?.nodes.includes(selected) ? selected : null;
  loadPane(before, radio("stage").value);
  select(back ?? (old ? sameNode(old, from, before.stage) : selected));
  beforeSwitch = old;
  showView();
}

function showView() {
  const view = radio("view").value;
  for (const part of document.querySelectorAll("[data-views]")) part.hidden = !part.dataset.views.includes(view);
  if (view === "code") {
    showCode("before-code", graph.code[radio("stage").value], before);
    showCode("after-code", graph.code.rewritten, after);
  } else if (view === "ir") {
    byId("programs").replaceChildren(...programsView(graph.programs, graph.report, selected?.match, goTo));
    byId("programs").querySelector(".current")?.scrollIntoView();
  } else if (view === "cuda") {
    const source = graph.kernels[byId("kernels").selectedIndex];
    showCode("cuda-code", source === undefined ? "// This graph has no CUDA source." : embedded("cuda", source));
  }
}

/** Marks the line that defines the `pane`'s current node, if there is one, and scrolls to it. */
function showCode(id, code, pane) {
  const node = pane?.current;
  const at = node ? code.split("\n").findIndex((line) => /^\s+([^\s:]+)(:| =)/.exec(line)?.[1] === node.name) : -1;
  const text = pane ? renamed(code, pane.stage.nodes, (each) => readableName(each).replaceAll("\n", " ")) : code;
  const lines = text.trimEnd().split("\n");
  const mark = element("mark", lines[at]);
  const parts = at < 0 ? [text] : [lines.slice(0, at).join("\n"), "\n", mark, "\n", lines.slice(at + 1).join("\n")];
  const numbers = lines.map((_, index) => index + 1).join("\n");
  byId(id).replaceChildren(element("pre.numbers", numbers), element("pre", ...parts));
  byId(id).scrollTo(0, mark.offsetTop - byId(id).clientHeight / 3);
}

/** Selects `node`, or nothing. Both panes highlight the nodes that pass `test`, or else the node's counterparts. */
function select(node, test) {
  selected = node;
  beforeSwitch = null;
  for (const pane of [before, after]) {
    const { nodes } = pane.stage;
    const related = test ? nodes.filter(test) : node ? counterparts(node, pane.stage) : [];
    pane.highlight(related, nodes.includes(node) ? node : null);
  }
  const hadFocus = byId("details").contains(document.activeElement);
  const onProgram = graph.programs[node?.match] ? () => radio("view", "ir").click() : null;
  byId("details").replaceChildren(...detailsView(node, graph.report, pick, onProgram));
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
  byId("results").replaceChildren(...(query ? resultsView(query, searched(), pickIn) : []));
}

/** The two stages on show, of the chosen graph and then of each other one that can be read. */
function searched() {
  const order = [graph.index, ...entries.keys()].filter((index, at) => !at || index !== graph.index);
  return order.filter((index) => !entries[index].error).flatMap((index) => {
    const { name, nodes, report } = graphAt(index);
    const sides = { Before: nodes?.[radio("stage").value], After: nodes?.rewritten };
    return Object.entries(sides).filter(([, each]) => Array.isArray(each)).map(([side, each]) => (
      { index, report, nodes: each, title: joined(side, entries.length > 1 && name) }
    ));
  });
}

function pickIn(node, { index }) {
  if (index !== graph.index) {
    openGraph(index);
    location.replace(`#${index}`);
  }
  if (!byId("main").hidden) pick(node);
}

// The address names the chosen graph, so that a reload, which brings the newer graphs, stays on it.
const addressed = () => Math.max(0, entries.findIndex((_, index) => location.hash === `#${index}`));

byId("chooser").append(...entries.map((entry) => element("option", label(entry))));
byId("chooser").onchange = ({ target }) => location.replace(`#${target.selectedIndex}`);
window.onhashchange = () => {
  if (addressed() === opened) return; // by a result of the search, which stays as it is
  openGraph(addressed());
  if (!byId("main").hidden) search();
};
byId("stages").onchange = () => (showStage(), search());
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
