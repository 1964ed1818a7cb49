"""The life of one rank in an evaluation: `torchrun -m shardline.train.evaluate [overrides]`."""

import json
import math
import sys
from contextlib import nullcontext
from dataclasses import replace

from rich.console import Console
from rich.progress import track

from ..conf.schema import Config
from ..model.errors import UserError, blaming
from ..parallel.mesh import Mesh
from ..parallel.parallelize import parallelize
from .agreement import require_same_contents
from .data.dataset import load_validation
from .data.loader import Loader
from .data.mixture import Mixture
from .data.rows import ExampleRows
from .data.tokenizer import Tokenizer
from .engine import evaluate
from .hardware import inference_precision
from .job import check_memory, degrees, make_job
from .origin import Origin, context_of, origin_of_inference, tokenizer_for
from .pretrained import Pretrained
from .process import run_as_rank
from .world import explaining_out_of_memory, joining


def settle(given: Config, ranks: int) -> tuple[Config, Origin]:
    config, origin = origin_of_inference(given)
    data, layout = config.data, degrees(config, ranks)
    if isinstance(origin, Pretrained) and data.val_path is None and data.path is None and not data.mix:
        raise UserError("Name the text to evaluate on: data.val_path=FILE.")
    # There are no steps. This batch size only suits the layout's checks, and leaves the micro-batch free.
    batch_size = layout.dp * layout.pp * (config.train.micro_batch_size or 64)
    # Nor is there an optimizer, so both engines would do the same.
    parallel = replace(config.parallel, engine="torch", offload=None, deepspeed_config=None)
    return replace(config, parallel=parallel, train=replace(config.train, batch_size=batch_size)), origin


def run(given: Config) -> None:
    with joining(given) as world:
        team = world.team
        config, origin = team.from_leader(lambda: settle(given, team.size))
        layout, tokenizer = world.layout(config), tokenizer_for(config, origin)
        rows = team.one_per_machine_first(lambda: _rows(config, tokenizer, origin))
        contents = " ".join(source.corpus.summary.fingerprint for source in rows.sources)
        require_same_contents(team, {"The validation data": contents})
        precision = inference_precision(config.train.precision, world.hardware)
        config = replace(config, train=replace(config.train, precision=precision))
        job = team.from_leader(lambda: make_job(config, layout, world.hardware, tokenizer.size))
        check_memory(job, world.hardware, bytes_per_parameter=4)
        weights, layout, leader = origin.checked_weights(team), job.layout, team.rank == 0
        if leader:
            print(_summary(config, origin, rows), flush=True)

        with explaining_out_of_memory(layout):
            mesh = Mesh(layout, world.device, world.timeout)
            model = parallelize(replace(job.work, compile=False), layout, mesh)
            weights.load(model.weights())
            passes, console = Loader(layout, mesh.dp_rank, mesh.device).validation(rows), Console(stderr=True)
            total, shown = math.ceil(len(rows) / (layout.dp * layout.micro_batch_size)), leader and console.is_terminal
            loss, targets = evaluate(
                model, track(passes, "", total, console=console, transient=True, disable=not shown)
            )
        if not loss < math.log(sys.float_info.max):
            raise UserError(f"The loss is {loss}: the weights of {origin.label} are broken.")
        if leader:
            print(json.dumps({"val_loss": loss, "perplexity": math.exp(loss), "tokens": targets}), flush=True)


def _rows(config: Config, tokenizer: Tokenizer, origin: Origin) -> Mixture:
    data, own = config.data, None if isinstance(origin, Pretrained) else origin.config.data
    inherited = own and (own.path, own.mix, own.val_path) == (data.path, data.mix, data.val_path)
    with blaming(f"{origin.label} names its data as seen from where it was trained") if inherited else nullcontext():
        return load_validation(data, tokenizer, config.model)


def _summary(config: Config, origin: Origin, rows: Mixture) -> str:
    data, context = config.data, context_of(config, origin)
    given = data.val_path or data.val_split
    lines = [
        f"Evaluating {origin.label} in {config.train.precision}, on {len(rows):,} rows of {data.seq_len} from "
        f"{given or 'the held-out end of the training data'}"
    ]
    packings = [source.packing for source in rows.sources if isinstance(source, ExampleRows)]
    if cut := sum(packing.cut for packing in packings):
        lines.append(f"{cut:,} examples are cut to fit {packings[0].room}")
    if data.seq_len > context:
        lines.append(f"The rows are longer than the {context:,} tokens that the model was trained on")
    return "\n".join(lines)


if __name__ == "__main__":
    run_as_rank("shardline.train.evaluate")
