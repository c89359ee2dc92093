// One stage of a graph, and which nodes of two stages stand for each other.

/** Links one stage's nodes, in place. Parameters are not drawn: the details of their users list them. */
class Stage {
  constructor(nodes, report) {
    this.report = report;
    this.nodes = nodes;
    for (const node of nodes) {
      node.users = [];
      node.inputs = [...new Set(node.inputs)].map((index) => this.nodes[index]);
      for (const input of node.inputs) input.users.push(node);
    }
    this.drawable = this.nodes.filter((node) => node.kind !== "parameter");
    for (const { start, period, times } of findBlocks(this.drawable, report)) {
      new Block(this.drawable.slice(start, start + period * times), period).show(null);
    }
  }
}

/** An input or a parameter goes by the user's name for it, and not by Dynamo's. */
const readableName = (node) => (node.kind === "input" || node.kind === "parameter" ? node.op : node.name);

/** `code`, with each name of one of the `nodes` replaced by `rename(node)`. Strings and comments stay as they are. */
function renamed(code, nodes, rename = readableName) {
  const byName = new Map(nodes.map((node) => [node.name, node]));
  const tokens = /'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|#.*|(?<![.\w])\w+(?![\w(=])/g;
  return code.replace(tokens, (token) => (byName.has(token) ? rename(byName.get(token)) : token));
}

const sameLine = (a, b) => a.source === b.source && a.module === b.module;
const sameOp = (a, b) => opName(a) === opName(b) && sameLine(a, b);
const sameOrigin = (a, b) => Number.isInteger(a.origin) && a.origin === b.origin;

/** The nodes of `stage` that stand for `node`: its match, its near miss or its call. The most alike are first. */
function counterparts(node, stage) {
  const tests = [
    (other) => node.match !== null && other.match === node.match,
    (other) => other.misses.some((index) => node.misses.includes(index)),
    (other) => sameOrigin(node, other) && sameOp(node, other),
    (other) => sameOrigin(node, other),
    (other) => sameOp(node, other) && other.name === node.name,
    (other) => sameOp(node, other),
    (other) => node.source && sameLine(node, other),
  ];
  const isEqual = (other) => other.op === node.op && sameLine(node, other);
  const likeness = (other) => (isEqual(other) ? 2 + (other.name === node.name) : Number(isFusedOp(other)));
  const found = tests.map((test) => stage.nodes.filter(test)).find((nodes) => nodes.length) ?? [];
  return found.sort((a, b) => likeness(b) - likeness(a));
}

/** The one node of `stage` that is `node` of the stage `from`. Older dumps have no origins, and go by the order. */
function sameNode(node, from, stage) {
  const expansion = stage.nodes.filter((other) => sameOrigin(node, other));
  if (expansion.length) return expansion.findLast((other) => sameOp(node, other)) ?? expansion.at(-1);
  const alike = ({ nodes }) => nodes.filter((other) => other.kind === node.kind && sameOp(node, other));
  return alike(stage)[alike(from).indexOf(node)] ?? counterparts(node, stage)[0];
}
