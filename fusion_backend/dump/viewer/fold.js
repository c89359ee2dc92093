// Finds blocks of nodes that repeat back to back, such as the layers of an encoder.

const LONGEST_PERIOD = 2000; // the search takes nodes × this many comparisons
const FEWEST_HIDDEN = 4; // a fold that hides less is not worth its frame

/** Equal numbers for nodes that look alike. A layer that fused differently differs, so no fold hides it. */
function signatures(nodes, { matches, misses }) {
  const numbers = new Map();
  return Int32Array.from(nodes, (node) => {
    const match = matches[node.match];
    const reasons = node.misses.map((index) => misses[index].reason);
    const op = node.kind === "call" ? node.op : node.kind;
    const key = JSON.stringify([op, node.value, match?.family, match?.applied, match?.reason, reasons]);
    if (!numbers.has(key)) numbers.set(key, numbers.size);
    return numbers.get(key);
  });
}

/** Each longest stretch [start, end) that holds its first `period` items at least twice. */
function periodicRuns(items) {
  const runs = [];
  for (let period = 1; period <= Math.min(LONGEST_PERIOD, items.length / 2); period++) {
    for (let start = 0; start + 2 * period <= items.length; start++) {
      let end = start + period;
      while (end < items.length && items[end] === items[end - period]) end++;
      if (end - start >= Math.max(2 * period, period + FEWEST_HIDDEN)) runs.push({ start, end, period });
      start = end - period;
    }
  }
  return runs;
}

/** Disjoint blocks {start, period, times} of positions in `nodes`. Those that hide the most are chosen first. */
function findBlocks(nodes, report) {
  const hidden = ({ start, end, period }) => (Math.floor((end - start) / period) - 1) * period;
  const cutsMatch = (at) => at > 0 && nodes[at].match !== null && nodes[at].match === nodes[at - 1].match;
  const taken = new Uint8Array(nodes.length);
  const blocks = [];
  for (let { start, end, period } of periodicRuns(signatures(nodes, report)).sort((a, b) => hidden(b) - hidden(a))) {
    while (start < end && taken[start]) start++;
    const clash = taken.subarray(start, end).indexOf(1);
    if (clash >= 0) end = start + clash;
    if (hidden({ start, end, period }) < FEWEST_HIDDEN) continue;

    // A run with items to spare can start at several places. Prefer one where a match starts too.
    const times = Math.floor((end - start) / period);
    const starts = Array.from({ length: ((end - start) % period) + 1 }, (_, shift) => start + shift);
    start = starts.find((at) => !cutsMatch(at)) ?? start;
    taken.fill(1, start, start + times * period);
    blocks.push({ start, period, times });
  }
  return blocks;
}

/** One stage's nodes, and which of them are drawn. Parameters never are: the nodes that use them list them. */
class Stage {
  constructor(nodes, report) {
    this.report = report;
    this.nodes = nodes.map((node) => ({ ...node, users: [] }));
    for (const node of this.nodes) {
      node.inputs = [...new Set(node.inputs)].map((index) => this.nodes[index]);
      for (const input of node.inputs) input.users.push(node);
    }
    this.drawable = this.nodes.filter((node) => node.kind !== "parameter");
    for (const { start, period, times } of findBlocks(this.drawable, report)) {
      const block = { period, times, folded: true };
      const members = this.drawable.slice(start, start + period * times);
      members.forEach((node, at) => Object.assign(node, { block, twin: members[at % period] }));
    }
  }
}

/** The node drawn in the place of `node`: in a folded block, its twin in the first repeat. */
const standIn = (node) => (node.block?.folded ? node.twin : node);
