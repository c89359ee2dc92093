// Finds blocks of nodes that repeat back to back, such as the layers of an encoder.

const LONGEST_PERIOD = 2000; // at worst, the search takes this many comparisons for each node
const FEWEST_HIDDEN = 4; // a fold that hides less is not worth its frame

/** A call's arguments without the names of nodes, and without the index by which a loop picks its step's slice. */
function constants(node) {
  const text = renamed(node.arguments ?? "", node.inputs, (input) => `<${node.inputs.indexOf(input)}>`);
  return ["select", "getitem"].includes(opName(node)) ? text.replace(/\d+(\)?)$/, "$1") : text;
}

/** Equal numbers for equal calls from one line. A layer that fused differently differs, so no fold hides it. */
function signatures(nodes, { matches, misses }) {
  const numbers = new Map();
  return Int32Array.from(nodes, (node) => {
    const match = matches[node.match];
    const fate = [match?.family, match?.applied, match?.reason, node.misses.map((index) => misses[index].reason)];
    const call = [node.op, constants(node), node.inputs.map((input) => input.value), node.line && node.source];
    const key = JSON.stringify([node.kind === "call" ? call : node.kind, node.value, fate, node.dead, !node.reason]);
    if (!numbers.has(key)) numbers.set(key, numbers.size);
    return numbers.get(key);
  });
}

/** How many repeats from `start` on are wired alike: in themselves, and from the second on to the one before. */
function wiredAlike(nodes, position, start, period, most) {
  const wiring = (repeat, reach) => {
    const first = start + repeat * period;
    const offset = (input) => (position.get(input) >= first - reach ? position.get(input) - first : "outside");
    return nodes.slice(first, first + period).map((node) => node.inputs.map(offset)).join(";");
  };
  const [within, carried] = [wiring(0, 0), most > 1 && wiring(1, period)];
  let times = 1;
  while (times < most && wiring(times, 0) === within && wiring(times, period) === carried) times++;
  return times;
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
  const position = new Map(nodes.map((node, at) => [node, at]));
  const blocks = [];
  for (let { start, end, period } of periodicRuns(signatures(nodes, report)).sort((a, b) => hidden(b) - hidden(a))) {
    while (start < end && taken[start]) start++;
    const clash = taken.subarray(start, end).indexOf(1);
    if (clash >= 0) end = start + clash;
    if (hidden({ start, end, period }) < FEWEST_HIDDEN) continue;

    // A run with items to spare can start at several places. Take the most natural.
    let left = Math.floor((end - start) / period);
    const starts = Array.from({ length: ((end - start) % period) + 1 }, (_, shift) => start + shift);
    start = least(starts, (at) => bond(nodes[at + period - 1], nodes[at + period]));
    while (left > 1) {
      let times = wiredAlike(nodes, position, start, period, left);
      if ((times - 1) * period < FEWEST_HIDDEN) times = 1;
      else {
        taken.fill(1, start, start + times * period);
        blocks.push({ start, period, times });
      }
      start += times * period;
      left -= times;
    }
  }
  return blocks;
}

/** Repeats back to back. Each node's `stretch` is the run of them that shares its frame, folded or not. */
class Block {
  constructor(members, period) {
    Object.assign(this, { members, period, times: members.length / period });
    members.forEach((node, at) => Object.assign(node, { block: this, repeat: Math.floor(at / period) }));
  }

  /** Opens "all" repeats, the one of that number, or with null none. */
  show(open) {
    this.open = open;
    const cuts = Number.isInteger(open) ? [0, open, open + 1, this.times] : [0, this.times];
    cuts.slice(1).forEach((end, at) => {
      const [first, times] = [cuts[at], end - cuts[at]];
      const stretch = { block: this, first, times, folded: open !== "all" && times > 1 };
      const members = this.members.slice(first * this.period, end * this.period);
      members.forEach((node, place) => Object.assign(node, { stretch, twin: members[place % this.period] }));
    });
  }
}

/** The node drawn in the place of `node`: in a folded stretch, its twin in the first repeat. */
const standIn = (node) => (node.stretch?.folded ? node.twin : node);
