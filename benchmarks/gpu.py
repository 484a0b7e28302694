"""Firesteel against `torch.compile` with CUDA graphs, on one GPU.

    python -m benchmarks.gpu [NAME ...] [--precision fp16,int8,tf32,fp32] [--tune] [--json FILE]

Models are made from their configurations, with random weights. Both sides take float32 or integer
tensors that are already on the GPU, read them in place, and leave their results there. A time is
the median wall time of one call, until the GPU has finished it. Everything is compiled first, in
processes of its own, and those then take turns to be timed. The peer of int8 is Firesteel's fp16.
"""

import argparse
import copy
import itertools
import json
import math
import multiprocessing
import statistics
import tempfile
import time
import traceback
import warnings
from pathlib import Path

NAMES = ("resnet50", "bert_base", "vit_base")
BATCHES = (1, 32)
TOKENS = 128
ROUNDS, SECONDS_PER_ROUND = 5, 0.1
MOST_ERRORS = {"fp16": 1e-2, "int8": 2e-1, "tf32": 1e-2, "fp32": 1e-5}


def make(name):
    """The model in float32, and a function from a batch size to its inputs."""
    import torch
    import transformers

    class Plain(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            dtype = next(self.parameters()).dtype
            given = (x.to(dtype) if x.is_floating_point() else x for x in inputs)
            return self.model(*given)[0].float()

    def images(batch):
        return (torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(1)),)

    def sentences(batch):
        ids = torch.randint(
            1000, 30000, (batch, TOKENS), generator=torch.Generator().manual_seed(1)
        )
        lengths = TOKENS - 1 - torch.arange(batch) % (TOKENS // 2)
        return ids, (torch.arange(TOKENS) < lengths[:, None]).long()

    torch.manual_seed(0)
    if name == "bert_base":
        model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    elif name == "vit_base":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    else:
        configuration = transformers.ResNetConfig(num_labels=1000)
        model = transformers.ResNetForImageClassification(configuration)
    # New biases are zero and new scales one, which a compiler could drop.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    return Plain(model).eval(), sentences if name == "bert_base" else images


def export(model, inputs, path):
    import torch

    example = inputs(2)
    sizes = (({0: "batch"},) * len(example),)
    torch.onnx.export(
        model, example, path, dynamic_shapes=sizes, external_data=False, verbose=False
    )


def cases(model, inputs, batches):
    """Each batch size, with its inputs on the GPU and its result from float64."""
    exact = copy.deepcopy(model).cuda().double()
    for batch in batches:
        given = [x.cuda() for x in inputs(batch)]
        yield batch, given, exact(*given)


def firesteel_calls(name, precision, tunes, streams):
    import torch

    import firesteel as fs

    model, inputs = make(name)
    points = [{"batch": batch} for batch in BATCHES if tunes]
    keywords = {"options": {"tune": points, "streams": streams, "tf32": precision == "tf32"}}
    if precision == "int8":
        keywords["calibration"] = [[x.numpy() for x in inputs(2)]]
        keywords["layers"] = None if name == "resnet50" else {"Attention": "fp16"}
    with tempfile.TemporaryDirectory() as folder:
        export(model, inputs, path := Path(folder, "model.onnx"))
        mode = "fp32" if precision == "tf32" else precision
        engine = fs.build(path, target="cuda", precision=mode, **keywords)
    calls = {}
    for batch, given, expected in cases(model, inputs, BATCHES):
        result = torch.full_like(expected, float("nan"))
        tensors = [fs.Buffer.from_dlpack(x) for x in given]
        out = {engine.outputs[0].name: fs.Buffer.from_dlpack(result)}

        def call(tensors=tensors, out=out, result=result):
            engine.run(tensors, out)
            return result

        calls[batch] = call, given, expected
    return calls


def torch_calls(name, precision, tunes, batch):
    import torch
    import torch._inductor.config

    model, inputs = make(name)
    ((_, given, expected),) = cases(model, inputs, [batch])
    torch._inductor.config.freezing = True  # It folds batch norms and merges Q, K and V.
    torch._inductor.config.compile_threads = 2
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = model.to("cuda", dtype, memory_format=torch.channels_last)
    for x in given:
        torch._dynamo.mark_static_address(x)
    mode = "max-autotune" if tunes else "reduce-overhead"
    compiled = torch.compile(model, mode=mode, dynamic=False)

    def call():
        result = compiled(*given)
        torch.cuda.synchronize()
        return result

    return {batch: (call, given, expected)}


def serve(pipe, prepare, *arguments):
    """Report each batch's error, and then time whichever batch is asked for."""
    warnings.simplefilter("ignore")
    try:
        import torch

        torch.set_num_threads(2)
        with torch.no_grad():
            calls, errors = prepare(*arguments), {}
            for batch, (call, given, expected) in calls.items():
                # It warms up on other values, so a result that was computed once would be wrong.
                values = given[0].clone()
                given[0].copy_(values.flip(-1))
                for _ in range(5):
                    call()
                given[0].copy_(values)
                result = call()
                errors[batch] = float((result - expected).norm() / expected.norm())
            pipe.send(errors)
            while (batch := pipe.recv()) is not None:
                times, end = [], time.perf_counter() + SECONDS_PER_ROUND
                while (start := time.perf_counter()) < end:
                    calls[batch][0]()
                    times.append(time.perf_counter() - start)
                pipe.send(1e3 * statistics.median(times))
    except Exception:
        pipe.send(traceback.format_exc())


def start(*job):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs, *job)).start()
    theirs.close()
    return ours


def measure(names, precisions, tunes, streams):
    """A row for each precision, model and batch, and the text of each failure."""
    peers = {p: ("firesteel", "fp16") if p == "int8" else ("torch", p) for p in precisions}
    sides = dict.fromkeys([*(("firesteel", p) for p in precisions), *peers.values()])
    started = []
    for name, (runtime, precision) in itertools.product(names, sides):
        if runtime == "firesteel":
            pipes = [start(firesteel_calls, name, precision, tunes, streams)]
        else:
            pipes = [start(torch_calls, name, precision, tunes, batch) for batch in BATCHES]
        started += [(name, runtime, precision, pipe) for pipe in pipes]
    ready, failures = {}, []
    for name, runtime, precision, pipe in started:
        try:
            errors = pipe.recv()
        except EOFError:
            errors = "its process died"
        who = f"{name}, {runtime} in {precision}"
        if isinstance(errors, str):
            failures.append(f"{who}: {errors}")
            continue
        for batch, error in errors.items():
            ready[name, batch, runtime, precision] = pipe, error
            if not error < MOST_ERRORS[precision]:
                failures.append(f"{who}: the error at batch {batch} is {error:.1e}")
    rows = []
    for precision, name, batch in itertools.product(precisions, names, BATCHES):
        pair = (("firesteel", precision), peers[precision])
        found = [ready.get((name, batch, *side), (None, math.nan)) for side in pair]
        rounds = [[timed(pipe, batch) for pipe, _ in found] for _ in range(ROUNDS)]
        row = {"model": name, "precision": precision, "batch": batch}
        rows.append(row | {"rounds": rounds, "errors": [error for _, error in found]})
    for pipe in {pipe for pipe, _ in ready.values()}:
        pipe.send(None)
    return rows, failures


def timed(pipe, batch):
    if pipe is None:
        return math.nan
    pipe.send(batch)
    return pipe.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--precision", default="fp16", help=f"some of {','.join(MOST_ERRORS)}")
    parser.add_argument("--tune", action="store_true", help="let both sides time their tiles")
    parser.add_argument("--streams", type=int, default=4, help="the most launches at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round here")
    arguments = parser.parse_args()
    precisions = arguments.precision.split(",")
    if unknown := {*arguments.names} - {*NAMES} | {*precisions} - {*MOST_ERRORS}:
        parser.error(f"unknown models or precisions: {', '.join(sorted(unknown))}")
    import firesteel as fs

    print(fs.Device("cuda").description)
    rows, failures = measure(arguments.names, precisions, arguments.tune, arguments.streams)
    print("| Model | Precision | Batch | Firesteel, ms | Peer, ms | Ratio | Errors: ours, peer's |")
    print("|---|---|---|---|---|---|---|")
    for row in rows:
        ours, theirs = map(statistics.median, zip(*row["rounds"], strict=True))
        errors = ", ".join(f"{error:.1e}" for error in row["errors"])
        times = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}×"
        print(f"| {row['model']} | {row['precision']} | {row['batch']} | {times} | {errors} |")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
