"""Firesteel against `torch.compile` with CUDA graphs, in fp16 on one GPU.

    python -m benchmarks.gpu [NAME ...] [--json FILE]

Models are made from their configurations, with random weights. Both sides take float32 or integer
tensors that are already on the GPU and leave their results there. A time is the median wall time
of one call, until the GPU has finished it. Everything is compiled first, in processes of its own,
and those then take turns to be timed. The peer copies each input into its graph's own memory.
"""

import argparse
import json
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
MOST_ERROR = 1e-2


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


def firesteel_calls(name, options):
    import torch

    import firesteel as fs

    model, inputs = make(name)
    with tempfile.TemporaryDirectory() as folder:
        export(model, inputs, path := Path(folder, "model.onnx"))
        engine = fs.build(path, target="cuda", precision="fp16", options=options)
    calls, model = {}, model.cuda()
    torch.backends.cudnn.allow_tf32 = False
    for batch in BATCHES:
        given = [x.cuda() for x in inputs(batch)]
        expected = model(*given)
        result = torch.full_like(expected, float("nan"))
        tensors = [fs.Buffer.from_dlpack(x) for x in given]
        out = {engine.outputs[0].name: fs.Buffer.from_dlpack(result)}

        def call(tensors=tensors, out=out, result=result):
            engine.run(tensors, out)
            return result

        calls[batch] = call, given, expected
    return calls


def torch_calls(name, batch):
    import torch
    import torch._inductor.config

    torch._inductor.config.freezing = True  # It folds batch norms and merges Q, K and V.
    torch._inductor.config.compile_threads = 2
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    model, inputs = make(name)
    given = [x.cuda() for x in inputs(batch)]
    expected = model.cuda()(*given)
    layout = torch.channels_last if name == "resnet50" else torch.contiguous_format
    model = model.half().to(memory_format=layout)
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)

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


def measure(names, options):
    """A row for each model and batch, and the text of each failure."""
    started = []
    for name in names:
        started.append((name, "firesteel", start(firesteel_calls, name, options)))
        started += [(name, "torch", start(torch_calls, name, batch)) for batch in BATCHES]
    rows, pipes, failures = {}, {}, []
    for name, side, pipe in started:
        try:
            errors = pipe.recv()
        except EOFError:
            errors = "its process died"
        if isinstance(errors, str):
            failures.append(f"{name}, {side}: {errors}")
            continue
        for batch, error in errors.items():
            rows.setdefault((name, batch), {})[side] = {"error": error, "rounds": []}
            pipes[name, batch, side] = pipe
            if not error < MOST_ERROR:
                failures.append(f"{name}, {side}: the error at batch {batch} is {error:.1e}")
    for (name, batch), sides in rows.items():
        for side in [*sides] * ROUNDS:
            pipes[name, batch, side].send(batch)
            sides[side]["rounds"].append(pipes[name, batch, side].recv())
    for pipe in set(pipes.values()):
        pipe.send(None)
    return [
        {"model": name, "batch": batch, **sides} for (name, batch), sides in rows.items()
    ], failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--tune", action="store_true", help="choose Firesteel's tiles by timing")
    parser.add_argument("--streams", type=int, default=4, help="the most launches at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round here")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    import firesteel as fs

    print(fs.Device("cuda").description)
    points = [{"batch": batch} for batch in BATCHES] if arguments.tune else []
    rows, failures = measure(arguments.names, {"tune": points, "streams": arguments.streams})
    print("| Model | Batch | Firesteel, ms | torch.compile, ms | Ratio | Errors against fp32 |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        sides = [
            row.get(side, {"rounds": [float("nan")], "error": float("nan")})
            for side in ("firesteel", "torch")
        ]
        ours, theirs = (statistics.median(side["rounds"]) for side in sides)
        errors = ", ".join(f"{side['error']:.1e}" for side in sides)
        times = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}×"
        print(f"| {row['model']} | {row['batch']} | {times} | {errors} |")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
