// Finds blocks of nodes that repeat back to back, such as the layers of an encoder.

const LONGEST_PERIOD = 2000; // at worst, the search takes this many comparisons for each node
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
    // Every such stretch has one of these probes in its first repeat.
    for (let probe = 0; probe + period < items.length; probe += period) {
      if (items[probe] !== items[probe + period]) continue;
      let [start, end] = [probe, probe + period];
      while (start > 0 && items[start - 1] === items[start - 1 + period]) start--;
      while (end < items.length && items[end] === items[end - period]) end++;
      if (end - start >= Math.max(2 * period, period + FEWEST_HIDDEN)) runs.push({ start, end, period });
      probe = end - period;
    }
  }
  return runs;
}

/** How much two neighbours belong together: by their match above all, then by the modules that hold both. */
function bond(first, second) {
  const path = second.module.split(".");
  const shared = first.module.split(".").findIndex((name, depth) => name !== path[depth]);
  return (first.match !== null && first.match === second.match ? 100 : 0) + (shared < 0 ? path.length : shared);
}

/** Disjoint blocks {start, period, times} of positions in `nodes`. Those that hide the most are chosen first. */
function findBlocks(nodes, report) {
  const hidden = ({ start, end, period }) => (Math.floor((end - start) / period) - 1) * period;
  const taken = new Uint8Array(nodes.length);
  const blocks = [];
  for (let { start, end, period } of periodicRuns(signatures(nodes, report)).sort((a, b) => hidden(b) - hidden(a))) {
    while (start < end && taken[start]) start++;
    const clash = taken.subarray(start, end).indexOf(1);
    if (clash >= 0) end = start + clash;
    if (hidden({ start, end, period }) < FEWEST_HIDDEN) continue;

    // A run with items to spare can start at several places. Take the most natural.
    const times = Math.floor((end - start) / period);
    const starts = Array.from({ length: ((end - start) % period) + 1 }, (_, shift) => start + shift);
    start = least(starts, (at) => bond(nodes[at + period - 1], nodes[at + period]));
    taken.fill(1, start, start + times * period);
    blocks.push({ start, period, times });
  }
  return blocks;
}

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
      const block = { period, times, folded: true };
      const members = this.drawable.slice(start, start + period * times);
      members.forEach((node, at) => Object.assign(node, { block, twin: members[at % period] }));
    }
  }
}

/** The node drawn in the place of `node`: in a folded block, its twin in the first repeat. */
const standIn = (node) => (node.block?.folded ? node.twin : node);
