"""The parts of the benchmark that compare ways to carry a step. Each side has two workers and one ps."""

import functools

import other_wires
from bench import Bench

TENSORFLOW, OVERLAP, BITS_16 = "--transport tensorflow", "--overlap_steps", "--gradient_bits 16"
NO_SAVES = "--checkpoint_secs=3600"


def _steps_a_second(bench: Bench, flags: list[str], steps: int, _: int) -> float:
    return bench.train(*flags, NO_SAVES, f"--train_steps={steps}")[1].rate(steps // 5)


def embedding(bench: Bench) -> None:
    """Memory is that of the worker that is not the chief, which also sets the first values and saves the model."""
    keras, small, graph = "Keras", "Keras, a tenth of the rows", "worker_do"
    memories = {"resident": "A worker's memory as it trains, in MiB", "peak": "A worker's memory at its peak, in MiB"}

    def examples(side: str, _: int) -> float:
        flags = [f"--embedding={'graph' if side == graph else 'keras'}", f"--data_dir={bench.clicks}", NO_SAVES]
        rows = 200_000 if side == small else 2_000_000
        status, log = bench.train(*flags, f"--rows={rows}", f"--train_steps={1000 + bench.sized(4000)}")
        for kind, measure in memories.items():
            bench.add(measure, side, status["metrics"][f"{kind}_mib_1"])
        return 256 * log.rate(1000)

    sides = {side: functools.partial(examples, side) for side in (keras, small, graph)}
    rate = bench.compare("Examples a second, with a table of 2 million rows of 16", sides)
    bench.at_least("a Keras Embedding / the same in worker_do", rate[keras] / rate[graph], 0.8)
    for kind, measure in memories.items():
        found = bench.medians(measure)
        bench.at_most(f"a Keras worker's {kind} memory, a table 10 times larger", found[keras] / found[small], 1.2)


def large(bench: Bench) -> None:
    flags = [f"--data_dir={bench.fashion}", "--width=2800"]
    sides = {
        side: functools.partial(_steps_a_second, bench, flags + side.split(), bench.sized(100))
        for side in ("--transport exchange", TENSORFLOW)
    }
    ours, theirs = bench.compare("Steps a second of a 40 MB model", sides).values()
    bench.at_least(f"a 40 MB model, async / {TENSORFLOW}", ours / theirs, 1)


def wires(bench: Bench) -> None:
    jobs = {"ymnist": [f"--data_dir={bench.fashion}"], "clicks": ["--clicks", f"--data_dir={bench.clicks}"]}
    for job, flags in jobs.items():
        sides = {
            wire: functools.partial(_steps_a_second, bench, [*flags, f"--wire={wire}"], bench.sized(4000))
            for wire in ("socket", *other_wires.WIRES)
        }
        ours, *others = bench.compare(f"Steps a second of {job}, by wire", sides).values()
        bench.at_least(f"{job} on a socket / on the best library", ours / max(others), 1.2)


def options(bench: Bench) -> None:
    def percent(option: str, seed: int) -> float:
        flags = [f"--data_dir={bench.fashion}", f"--learning_rate={bench.args.learning_rate}", f"--seed={seed}"]
        return 100 * bench.train(*flags, "--epochs=10", *option.split())[0]["metrics"]["test_accuracy"]

    sides = {option: functools.partial(percent, option) for option in ("--update async", OVERLAP, BITS_16)}
    bench.compare(f"Test accuracy in %, 10 epochs at rate {bench.args.learning_rate}", sides)
