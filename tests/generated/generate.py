"""Makes a training program from a seed.

Kernels are compiled for their widths and expressions, so those come from small sets. The sizes are such that
`fuse="auto"` takes most blocks on a GPU.
"""

import itertools
import math
import random
from dataclasses import replace

from compare import is_valid
from program import Line, Program

WIDTH, HIDDEN, TOKENS, HEADS = 16, 32, 8, 2
ROWS = [(256,), (256,), (24,)]
SEQUENCES = [(32, TOKENS), (32, TOKENS), (3, TOKENS)]
IMAGES = {"cpu": (4, WIDTH, 8, 8), "cuda": (128, WIDTH, 32, 32)}
ACTIVATIONS = ["F.relu", "F.relu", "torch.tanh", "torch.tanh", "F.gelu"]
ALONG_ROWS = [
    "{h}.softmax(-1)",
    "{h}.log_softmax(-1) * {other}",
    "{h}.cumsum(-1).flip(-1)",
    "{h} - {h}.amax(-1, keepdim=True)",
    "F.normalize({h}, dim=-1) + {other}.roll(3, -1)",
    "torch.cat([{h}[..., :5].tanh(), {other}[..., 5:]], -1)",
]
COPIES = ["{}.clone()", "{}.clone()", "{}.clone()", "{} * 1", "{} + 0", "{}.contiguous()", "{}.float()"]
ALIASES = ["{}.detach()", "{}.detach()", "{0}.view_as({0})"]
# With a small eps, Adam turns a gradient that is all rounding error into a whole step.
OPTIMIZERS = [
    "SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.5, {})",
    "Adam(model.parameters(), lr=0.1, eps=1.0, {})",
    "AdamW(model.parameters(), lr=0.1, eps=1.0, weight_decay=1.0, {})",
]


def generate(seed, device):
    """The first draft that eager can run, with those of its writes that leave eager's gradients as they are."""
    for attempt in range(100):
        draft = _Writer(random.Random(f"{seed} {attempt}"), device).program()
        program = replace(draft, between=())
        if program.trained and is_valid(program):
            for write in draft.between:
                if is_valid(longer := replace(program, between=(*program.between, write))):
                    program = longer
            return program
    raise RuntimeError(f"eager runs no draft of seed {seed}")


class _Writer:
    """A block takes the name of a value and gives that of its result. A habit adds code around the blocks so far."""

    def __init__(self, rng, device):
        self.rng, self.device, self.numbers = rng, device, itertools.count(1)
        self.members, self.inputs, self.lines, self.shapes = {}, {}, [], {}
        self.parameters, self.buffers, self.returned, self.postponed = [], [], [], []
        self.activation = rng.choice(ACTIVATIONS)
        self.bare = self.chance(0.35)  # with nothing between its blocks, a graph can run without Inductor
        self.hidden_dropout = 0.5 * self.chance(0.15)

    def program(self):
        rng = self.rng
        first = rng.choice([self.chain] * 3 + [self.attention, self.encoder, self.conv, self.conv, *self.row_blocks()])
        h = first(self.start(first))
        for _ in range(rng.choice([0, 0, 1] if self.bare else [0, 1, 1, 2])):
            self.habits()
            x = h if self.chance(0.75) else self.like(h)
            h = rng.choice(self.blocks_for(x))(x)
        self.habits()
        self.lines += self.postponed

        read = set().union(*(line.reads for line in self.lines if line.results))
        ends = [x for x in self.values() if x not in read]
        inner = [x for x in self.values() if x in read and self.chance(0.12)]
        trained = [*ends, *(x for x in inner if self.chance(0.6))]
        program = Program(self.device, self.members, self.inputs, tuple(self.lines), tuple(trained))
        autocast = self.chance(0.22) and not program.hides_masks  # whose check needs float32's precision
        program = replace(program, returned=(*inner, *self.returned), autocast=autocast)
        if self.chance(0.5 if program.draws or program.hides_masks else 0.05):
            program = replace(program, memory_budget=rng.choice([0.0, 0.5, 0.9]))
        if self.chance(0.85):  # PyTorch itself passes by a hook on an output
            lines = (x for x in self.lines if not ("register_hook" in x.code and x.reads <= {*program.outputs}))
            program = replace(program, lines=tuple(lines))
        if self.chance(0.25):
            program = replace(program, frozen=tuple(x for x in self.parameters if self.chance(0.4)))
        if self.chance(0.25):
            kind = rng.choice(["foreach=False", "foreach=False", "foreach=True", "fused=True"])
            compiled = len(self.parameters) <= 6 and self.chance(0.7)  # each parameter adds to the time to compile
            program = replace(program, optimizer=rng.choice(OPTIMIZERS).format(kind), compiled_step=compiled)
        if self.chance(0.5 if program.memory_budget is None else 0.1):  # PyTorch's recomputations read what changed
            program = replace(program, between=tuple(dict.fromkeys(self.write(program) for _ in range(4))))
        return program.pruned()

    def chance(self, probability):
        return self.rng.random() < probability

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def values(self):
        return [name for line in self.lines for name in line.results]

    def like(self, x):
        """Any value or input of that shape."""
        return self.rng.choice([name for name, shape in self.shapes.items() if shape == self.shapes[x]])

    def let(self, code, source, shape=None, stem="h"):
        """A `{name}` in the code stands for the new value's."""
        name = self.name(stem)
        self.shapes[name] = self.shapes[source] if shape is None else shape
        stand_in = source if self.shapes[name] == self.shapes[source] else None
        self.lines.append(Line(f"{name} = {code.format(name=name)}", stand_in))
        return name

    def now_or_later(self, code):
        (self.lines if self.chance(0.5) else self.postponed).append(Line(code))

    def input(self, shape, grad, layout=""):
        name = self.name("x")
        self.inputs[name], self.shapes[name] = f"torch.randn{shape}{layout}{'.requires_grad_()' * grad}", shape
        return name

    def member(self, stem, value, parameters=("weight", "bias")):
        name = self.name(stem)
        self.members[name] = value
        self.parameters += [f"{name}.{x}" if x else name for x in parameters]
        return f"self.{name}"

    def parameter(self, stem, shape, scale):
        return self.member(stem, f"nn.Parameter({scale} * torch.randn({list(shape)}))", [""])

    def buffer(self, stem, shape):
        member = self.member(stem, f"nn.Buffer(torch.randn({list(shape)}))", [])
        self.buffers.append(member.removeprefix("self."))
        return member

    def linear(self, inputs=WIDTH, outputs=WIDTH):
        value = f"nn.Linear({inputs}, {outputs})"
        if (equal := [name for name, x in self.members.items() if x == value]) and self.chance(0.1):
            return f"self.{self.rng.choice(equal)}"
        return self.member("fc", value)

    def resized(self, x, width):
        return (*self.shapes[x][:-1], width)

    def start(self, block):
        if block == self.conv:
            turned = self.bare or self.device == "cuda" or self.chance(0.5)
            return self.input(IMAGES[self.device], self.chance(0.5), ".to(memory_format=torch.channels_last)" * turned)
        leading = SEQUENCES if block in (self.attention, self.encoder) else ROWS + SEQUENCES
        return self.input((*self.rng.choice(leading), WIDTH), self.chance(0.6))

    def row_blocks(self):
        blocks = [self.chain, self.residual_norm, self.vae, self.flow, self.along_rows, self.across_rows, self.loop]
        blocks += [self.pairs, self.wide_head]
        return blocks if self.bare else [*blocks, self.stateful, self.stateful, self.checkpointed]

    def blocks_for(self, x):
        if len(self.shapes[x]) == 4:
            return [self.conv, self.conv, self.classifier, self.points, self.frozen_stem, self.frozen_stem]
        return self.row_blocks() + [self.attention, self.encoder, self.points] * (len(self.shapes[x]) == 3)

    # Blocks

    def layer(self, x, width=WIDTH, activation=""):
        call = f"{self.linear(self.shapes[x][-1], width)}({x})"
        return self.let(f"{activation}({call})" if activation else call, x, self.resized(x, width))

    def perhaps_dropped(self, x, probability):
        if self.hidden_dropout and self.chance(3 * probability):
            return self.let(f"F.dropout({x}, {self.hidden_dropout})", x)
        return self.let(f'dropout({x}, "{{name}}")', x, stem="dropped") if self.chance(probability) else x

    def mlp(self, x):
        return self.layer(self.perhaps_dropped(self.layer(x, HIDDEN, self.activation), 0.25))

    def chain(self, x):
        form = self.rng.choice(["layer", "mlp", "mlp", "cat", "residual"])
        if form == "layer":
            return self.layer(x, activation=self.activation)
        if form == "cat":
            return self.mlp(self.let(f"torch.cat([{x}, {self.like(x)}], -1)", x, self.resized(x, 2 * WIDTH)))
        y = self.mlp(x)
        return self.let(f"{x} + {y}", y) if form == "residual" else y

    def residual_norm(self, x):
        norm = self.member("norm", f"nn.LayerNorm({WIDTH})")
        y = self.perhaps_dropped(self.mlp(self.let(f"{norm}({x})", x) if self.chance(0.3) else x), 0.1)
        total = self.let(f"{x} + {y}", y)
        return self.let(f"{norm}({total})", total)

    def along_rows(self, x):
        h = self.layer(x)
        code = self.rng.choice([*ALONG_ROWS, "cross_entropy"])
        if code != "cross_entropy":
            y = self.let(code.format(h=h, other=self.like(h)), h)
            return self.layer(y) if self.chance(0.6) else y
        label, weight = self.name("x"), self.member("weights", f"nn.Buffer(torch.rand({WIDTH}) + 0.5)", [])
        self.inputs[label] = f"torch.randint({WIDTH}, {self.shapes[h][:-1]}).flatten()"
        self.buffers.append(weight.removeprefix("self."))
        self.let(f"F.cross_entropy({h}.flatten(0, -2), {label}, {weight}, ignore_index=3)", h, (), "loss")
        return h

    def across_rows(self, x):
        """Messages along edges, or a pool over the tokens. At most two rows meet, so that atomics repeat too."""
        if len(self.shapes[x]) == 3:
            pool = self.rng.choice(["mean", "sum", "amax"])
            pooled = self.let(f"{self.mlp(x)}.{pool}(1, keepdim=True)", x, (self.shapes[x][0], 1, WIDTH))
            return self.let(f"{x} + {pooled}", x)
        source, target = self.name("x"), self.name("x")
        self.inputs |= dict.fromkeys((source, target), f"torch.randperm({self.shapes[x][0]}) // 2")
        sent = self.let(self.rng.choice([f"{x}[{source}]", f"{x}.index_select(0, {source})"]), x)
        sent = self.mlp(sent) if self.chance(0.7) else sent
        return self.let(f"torch.zeros_like({sent}).index_add(0, {target}, {sent})", x)

    def points(self, x):
        """Convolutions with a window of 1 on pixels or tokens, and perhaps a pool layer over all of them."""
        dims = len(self.shapes[x]) - 2
        first, second = (
            self.member("conv", f"nn.Conv{dims}d({a}, {b}, 1)") for a, b in [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        )
        turned = ".mT" * (dims == 1)
        code = f"{second}({self.activation}({first}({x}{turned})))"
        if self.chance(0.6):
            code = f"{x}{turned} + F.adaptive_{self.rng.choice(['max', 'avg'])}_pool{dims}d({code}, 1)"
        return self.let(f"({code}){turned}", x)

    def loop(self, x):
        first, second, turns = self.linear(WIDTH, HIDDEN), self.linear(HIDDEN, WIDTH), self.rng.choice([5, 6])
        shift = self.rng.choice(["0.1 * t", "0.1 * t", self.like(x), f"{self.buffer('state', [turns, WIDTH])}[t]"])
        turn = f"lambda h, t: h + {second}({self.activation}({first}(h + {shift}))) / (t + 2)"
        found, h = self.name("states"), self.name("h")
        self.lines.append(Line(f"{found}, {h} = looped({turn}, {x}, {turns})", x))
        self.shapes |= {found: (turns, *self.shapes[x]), h: self.shapes[x]}
        return h

    def pairs(self, x):
        """The products of x and three rows of a table."""
        leading, index = self.shapes[x][:-1], self.name("x")
        self.inputs[index] = f"torch.randint({HIDDEN}, {(*leading, 3)})"
        table = (
            self.parameter("table", (HIDDEN, WIDTH), 1) if self.chance(0.7) else self.buffer("state", (HIDDEN, WIDTH))
        )
        found = (
            self.bags(index, table, leading) if self.chance(0.4) else f"F.embedding({index}, {table}, padding_idx=2)"
        )
        rows = self.let(found, x, (*leading, 3, WIDTH))
        if table.startswith("self.state") and not self.bare:
            self.now_or_later(f"{table}.mul_(-0.5)")
        vectors = self.let(f"torch.cat([{x}.unsqueeze(-2), {rows}], -2)", x, (*leading, 4, WIDTH))
        products = self.let(f"{vectors} @ {vectors}.mT", x, (*leading, 4, 4))
        picks = self.member("picks", f"nn.Buffer(torch.randint(4, (2, {WIDTH})))", [])
        picked = self.let(products + self.rng.choice([f"[..., {picks}[0], {picks}[1]]", ".flatten(-2)"]), x)
        return self.let(f"torch.tanh({self.linear()}({picked} * 0.1))", x)

    def bags(self, index, table, leading):
        """Code for three bags of each sample: one of equal lengths, and two with offsets, of which some are empty."""
        count, flat = f"{index}.numel() // 3", f"{index}.flatten()"
        offsets = self.name("x")
        self.inputs[offsets] = f"torch.arange({math.prod(leading)}) // 2 * 5"
        other = self.parameter("table", (HIDDEN, WIDTH), 1)
        calls = (
            f"F.embedding_bag({index}.view({count}, 3), {other})",
            f"F.embedding_bag({flat}, {table}, {offsets}, padding_idx=2)",
            f"F.embedding_bag({flat}, {other}, {offsets}, mode='sum', per_sample_weights={flat} / {HIDDEN})",
        )
        return f"torch.stack([{', '.join(calls)}], 1).view({(*leading, 3, WIDTH)})"

    def checkpointed(self, x):
        first, second = self.linear(WIDTH, HIDDEN), self.linear(HIDDEN, WIDTH)
        hidden = f"{self.activation}({first}(x))"
        if self.chance(0.7):
            return self.let(f"checkpoint(lambda x: {second}({hidden}), {x}, use_reentrant=False)", x)
        dropped, y = self.name("dropped"), self.name("h")
        body = f'lambda x: (y := dropout({hidden}, "{dropped}"), {second}(y))'
        self.lines.append(Line(f"{dropped}, {y} = checkpoint({body}, {x}, use_reentrant=False)", x))
        self.shapes |= {dropped: self.resized(x, HIDDEN), y: self.shapes[x]}
        return y

    def stateful(self, x):
        """Layers that read a buffer, which is written before, between or after its uses."""
        whole = self.chance(0.5)
        state = self.buffer("state", self.shapes[x] if whole else [WIDTH])

        def write(source):
            value = f"{source}.detach()" if whole else f"{source}.detach().flatten(0, -2).mean(0)"
            return self.rng.choice([f"{state}.copy_({value})", f"{state}.add_({value})", f"{state}.mul_(-0.5)"])

        if self.chance(0.25):
            self.lines.append(Line(write(x)))
        for _ in range(self.rng.choice([1, 1, 2])):
            form = self.rng.choice(["centre", "shift", "gate", "cat" if whole else "centre"])
            if form == "cat":
                h = self.let(f"torch.cat([{x}, {state}], -1)", x, self.resized(x, 2 * WIDTH))
            elif form == "centre":
                h = self.let(f"{x} - {state}", x)
            else:
                operand = f"+ {state}" if form == "shift" else f"* {state}.clone()"
                h = self.let(f"{self.activation}({self.linear()}({x}) {operand})", x)
            x = self.rng.choice([self.mlp, self.layer, self.flow] if form == "centre" else [self.mlp, self.layer])(h)
            if self.chance(0.8):
                self.now_or_later(write(x))
        return x

    def mask(self):
        shape = TOKENS, TOKENS
        if self.chance(0.5):
            return self.input(shape, grad=self.chance(0.2))
        mask = self.buffer("mask", shape)
        if not self.bare and self.chance(0.4):
            self.postponed.append(Line(f"{mask}.neg_()"))
        return mask

    def attention(self, x):
        split = (self.shapes[x][0], HEADS, TOKENS, WIDTH // HEADS)

        def heads(source):
            return self.let(f"{source}.unflatten(-1, ({HEADS}, -1)).transpose(1, 2)", x, split)

        q, k, v = (heads(f"{self.linear()}({x})") for _ in range(3)) if self.chance(0.4) else [heads(x)] * 3
        mask = self.mask() if self.chance(0.75) else None
        if self.chance(0.4):
            mixed = self.let(
                f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, dropout_p={self.hidden_dropout})", v
            )
        else:
            scores = f"{q} @ {k}.mT * 0.3"
            if mask:
                hidden = f"({scores}).masked_fill({mask} > 1, -1e4)"
                scores = hidden if self.chance(0.25) else f"{scores} + {mask}"
            weights = self.let(f"torch.softmax({scores}, -1)", q, (*split[:3], TOKENS))
            mixed = self.let(f"{self.perhaps_dropped(weights, 0.2)} @ {v}", v)
        return self.let(f"{mixed}.transpose(1, 2).flatten(2)", x)

    def decoder(self, x):
        """Its heads may share their keys. Its rotary tables are made, and written to, as masks are."""
        size, keys = WIDTH // HEADS, self.rng.choice([1, HEADS])
        norms = [self.member("norm", f"nn.RMSNorm({WIDTH}, 0.1)", ["weight"]) for _ in range(2)]
        rotate = f"(lambda y: y * {self.mask()} + y.roll({size // 2}, -1) * {self.mask()})"
        h = self.let(f"{norms[0]}({x})", x)
        q, k, v = (
            f"{self.linear(WIDTH, count * size)}({h}).unflatten(-1, ({count}, -1)).transpose(1, 2)"
            for count in (HEADS, keys, keys)
        )
        mixed = f"F.scaled_dot_product_attention({rotate}({q}), {rotate}({k}), {v}, is_causal=True, enable_gqa=True)"
        x = self.let(f"{x} + {self.linear()}({mixed}.transpose(1, 2).flatten(2))", x)
        h = self.let(f"{norms[1]}({x})", x)
        gate, up = (f"{self.linear(WIDTH, HIDDEN)}({h})" for _ in range(2))
        return self.let(f"{x} + {self.linear(HIDDEN)}(F.silu({gate}) * {up})", x)

    def encoder(self, x):
        if self.chance(0.4):
            return self.decoder(x)
        options = f"dropout={self.hidden_dropout}, batch_first=True, norm_first={self.chance(0.5)}"
        parameters = ["self_attn.in_proj_bias", "self_attn.out_proj.bias", "linear1.bias", "linear2.bias"]
        parameters += ["linear1.weight", "norm1.weight", "norm1.bias", "norm2.bias"]
        layer = self.member("encoder", f"nn.TransformerEncoderLayer({WIDTH}, {HEADS}, {HIDDEN}, {options})", parameters)
        # Without is_causal, the layer would read the mask's values to find out.
        mask = f", {self.mask()}, is_causal=False" if self.chance(0.3) else ""
        return self.let(f"{layer}({x}{mask})", x)

    def vae(self, x):
        hidden = self.layer(x, HIDDEN, self.activation) if self.chance(0.6) else x
        mean, log_var = self.layer(hidden), self.layer(hidden)
        if self.chance(0.6):
            noise = self.let(f'noise({mean}, "{{name}}")', mean, stem="noise")
        else:
            noise = self.input(self.shapes[x], grad=False)
        z = self.let(f"{mean} + {noise} * torch.exp(0.5 * {log_var})", mean)
        y = self.layer(z) if self.chance(0.7) else z
        loss = f"-0.5 * torch.sum(1 + {log_var} - {mean} ** 2 - {log_var}.exp())"
        if self.chance(0.6):
            target = x if self.chance(0.5) else self.input(self.shapes[x], grad=False)
            loss += f' + F.mse_loss({y}, {target}, reduction="sum")'
        self.let(loss, x, (), stem="loss")
        return y

    def flow(self, x):
        # These scales keep w·u far above -1, where the log-determinant has a pole.
        w, u = self.parameter("w", (2, WIDTH), 0.2), self.parameter("u", (2, WIDTH), 0.15)
        b, log_det, z = self.parameter("b", (2,), 0.5), self.name("log_det"), self.name("h")
        self.lines.append(Line(f"{z}, {log_det} = planar({x}, {w}, {u}, {b})", x))
        self.shapes |= {z: self.shapes[x], log_det: self.shapes[x][:-1]}
        return z

    def conv(self, x):
        rng, source = self.rng, x
        if self.chance(0.75):
            bias = not self.bare and self.chance(0.5)
            value = f"nn.Conv2d({WIDTH}, {WIDTH}, 3, padding=1, bias={bias}).to(memory_format=torch.channels_last)"
            x = self.let(f"{self.member('conv', value, ['weight', 'bias'][: 1 + bias])}({x})", x)
        if self.chance(0.25):
            norm = self.member("norm", f"nn.GroupNorm(4, {WIDTH})")
        else:
            norm = self.member("norm", f"nn.BatchNorm2d({WIDTH}, momentum=0.5){'.eval()' * self.chance(0.2)}")
            self.buffers += [f"{norm.removeprefix('self.')}.running_{name}" for name in ("mean", "var")]
        y = self.let(f"{norm}({x})", x)
        if self.chance(0.15):
            y = self.let(f"{y} + {source}", y)
        y = self.let(f"{self.activation}({y})", y)
        if not self.bare and self.chance(0.6):
            if f"{norm.removeprefix('self.')}.running_mean" in self.buffers:
                self.use_statistics(norm, x)
            if self.chance(0.7):
                self.let(f"{self.activation}({norm}({source}.square()))", source)
        batch, channels, size, _ = self.shapes[y]
        if size > 2 and self.chance(0.6):
            y = self.let(
                f"F.{rng.choice(['max', 'max', 'avg'])}_pool2d({y}, 2)", y, (batch, channels, *[size // 2] * 2)
            )
            if self.chance(0.25):
                y = self.let(f"{self.member('norm', f'nn.GroupNorm(4, {WIDTH})')}({y})", y)
        return y

    def wide_head(self, x):
        """A score for each row, beside a layer. Only a sum of a wide layer is fused with its gradient."""
        if self.chance(0.5):
            return self.wide_norm(x)
        reduction = self.rng.choice(["logsumexp(-1)", "amax(-1)", "min(-1).values", "mean(-1)"])
        logits = f"{self.activation}({self.linear(self.shapes[x][-1], 260)}({x}))"
        self.let(f"{logits}{'.detach()' * ('mean' not in reduction)}.{reduction}", x, self.shapes[x][:-1], "score")
        return self.layer(x)

    def wide_norm(self, x):
        """Scores without gradients, beside a layer. With 256 rows, the wide layer gives the norm its statistics."""
        layer = self.member("fc", f"nn.Linear({self.shapes[x][-1]}, 8192).requires_grad_(False)", [])
        kind = self.rng.choice(["BatchNorm1d(8192, momentum=0.5)", "GroupNorm(8, 8192)"])
        norm = self.member("norm", f"nn.{kind}.requires_grad_(False)", [])
        scores = f"{norm}(torch.tanh({layer}({x}.detach().flatten(0, -2))))"
        self.let(f"{scores}[:, :{WIDTH}].clone()", x, (math.prod(self.shapes[x][:-1]), WIDTH), "score")
        if "Batch" in kind and self.chance(0.5):
            self.let(f"{norm}.running_var[:{WIDTH}].clone()", x, (WIDTH,), stem="statistic")
        return self.layer(x)

    def frozen_stem(self, x):
        """A convolution without gradients gates x. On a GPU, it is large enough for a kernel of its own."""
        kind = self.rng.choice(["Conv2d", "ConvTranspose2d"])
        options = f"padding=1, groups={self.rng.choice([1, 1, WIDTH])}"  # with groups, its result is stored
        conv = self.member("conv", f"nn.{kind}({WIDTH}, {WIDTH}, 3, {options}).requires_grad_(False)", [])
        shift = self.buffer("state", [WIDTH, 1, 1])
        tail = self.rng.choice(["softmax(1)", "logsumexp(1, True)", "amin(1, True)", "mean((2, 3), True)"])
        y = f"{conv}({x}.detach()) + {shift}"
        if self.chance(0.6):
            kind = self.rng.choice(["BatchNorm2d({}, momentum=0.5)", "GroupNorm(4, {})", "InstanceNorm2d({})"])
            y = f"{self.member('norm', f'nn.{kind.format(WIDTH)}.requires_grad_(False)', [])}({y})"
        gate = self.let(f"{self.activation}({y}).{tail}", x, (), "gate")
        if not self.bare and self.chance(0.5):
            self.now_or_later(f"{shift}.mul_(-0.5)")
        return self.let(f"{x} * {gate}", x)

    def use_statistics(self, norm, x):
        statistic = f"{norm}.running_{self.rng.choice(['mean', 'var'])}"
        form = self.rng.choice(["average", "average", "return", "write"])
        if form == "average":
            self.lines.append(Line(f"{self.buffer('state', [WIDTH])}.lerp_({statistic}, 0.5)"))
        elif form == "return":
            self.let(f"{statistic}.clone()", x, (WIDTH,), stem="statistic")
        else:
            self.lines.append(Line(f"{statistic}.data.mul_(0.5)"))

    def classifier(self, x):
        return self.chain(self.let(f"{x}.mean((2, 3))", x, self.shapes[x][:2]))

    # Habits

    def habits(self):
        for _ in range(self.rng.choice([0, 0, 0, 1] if self.bare else [0, 1, 1, 2])):
            habits = [self.copy, self.equal_call] + [self.hook, self.hook, self.share, self.detach] * (not self.bare)
            habit, values = self.rng.choice(habits), self.values()
            habit(values[-1] if habit != self.hook and self.chance(0.4) else self.rng.choice(values))

    def definition(self, x):
        return next(i for i, line in enumerate(self.lines) if x in line.results)

    def hook(self, x):
        place = self.rng.choice([self.definition(x) + 1, len(self.lines), len(self.lines)])
        self.lines.insert(place, Line(f"{x}.register_hook(lambda grad: grad * 0.5)"))

    def copy(self, x):
        self.let(self.rng.choice(COPIES).format(x), x)
        if self.chance(0.5):
            self.let(self.rng.choice(ALIASES).format(x), x)
        if self.chance(0.7):
            self.returned.append(x)

    def detach(self, x):
        self.let(f"{x}.detach()", x)

    def equal_call(self, x):
        line = self.lines[self.definition(x)]
        if line.results == [x] and f'"{x}"' not in line.code:
            self.let(line.code.partition(" = ")[2], x)
            self.returned.append(x)

    def share(self, x):
        if self.chance(0.3):
            self.let(f"{x}.square().mean()", x, ())
        else:
            self.let(self.rng.choice([f"{x} * {self.like(x)}", f"{x}.cumsum(-1).relu()"]), x)

    def write(self, program):
        """A write between the passes, but to no labels."""
        rng = self.rng
        targets = [f"model.{x}" for x in self.parameters + 2 * self.buffers]
        targets += [f'inputs["{x}"]' for x in self.inputs if x in self.shapes] + [
            f'outputs["{x}"]' for x in program.outputs
        ]
        target = rng.choice(targets)
        if target.removeprefix("model.") in self.parameters and self.chance(0.3):
            return f"fused_step({target})"
        unversioned = self.chance(0.5 if target.startswith("model.") else 0.15)
        return f"{target}{'.data' * unversioned}.{'add_(1)' if 'running_var' in target else 'mul_(-2).add_(1)'}"
