"""Training steps with AdamW: sharded beside FSDP2, and QLoRA beside LoRA on the float model."""

import resource
from collections.abc import Callable

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from benchmarks.contenders import MODELS, quantized_folder
from benchmarks.timing import interleaved, print_table, repeat

# The first of each is compared with the others.
SHARDED = ("anyshard", "FSDP2", "FSDP2, keeping the weights")
ADAPTED = ("QLoRA", "LoRA", "QLoRA with no checkpointing")


def sharded_by_fsdp(reshards: bool) -> torch.nn.Module:
    """From the meta device, so that its peak has no whole model in it either. The values do not change the time."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODELS["135M"]), dtype=torch.float32)
    for layer in model.model.layers:
        fully_shard(layer, mesh=ash.init(), reshard_after_forward=reshards)
    fully_shard(model, mesh=ash.init())
    model.to_empty(device="cpu").init_weights()
    return model


def model_of(name: str, shares: tuple[int, int] | None = None) -> torch.nn.Module:
    if name == "anyshard":
        module = ash.from_pretrained(MODELS["135M"], data_mesh=ash.init(), data_shares=shares)
        return ash.DataParallel(module, ash.init(), shard=True)
    if name.startswith("FSDP2"):
        return sharded_by_fsdp(reshards=name == "FSDP2")
    if name.startswith("QLoRA"):
        base = ash.from_pretrained(quantized_folder("1.7B"))
        base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=name == "QLoRA")
    else:
        base = AutoModelForCausalLM.from_pretrained(MODELS["1.7B"], dtype=torch.float32)
    return get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def stepper(model: torch.nn.Module) -> tuple[Callable[[int], None], torch.optim.Optimizer]:
    """Returns a function that takes a step on so many tokens."""
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)

    def step(tokens: int) -> None:
        ids = torch.randint(1000, (1, tokens))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def seconds(names: tuple[str, ...], lengths: list[int], rounds: int) -> list[list[float]]:
    steps = {name: stepper(model_of(name))[0] for name in names}
    return [
        list(interleaved({name: lambda step=step, n=n: step(n) for name, step in steps.items()}, rounds).values())
        for n in lengths
    ]


def peak_gigabytes(name: str, tokens: int) -> float:
    step, _ = stepper(model_of(name))
    repeat(lambda: step(tokens), 3)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def state_bytes(shares: tuple[int, int]) -> int:
    """Of this rank's parameters and moments. The gradients are as large as the parameters."""
    model = model_of("anyshard", shares)
    step, optimizer = stepper(model)
    step(16)
    moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return sum(each.to_local().nbytes for each in (*model.parameters(), *moments))


def row(title: str, unit: str, values: list[float]) -> list[str]:
    ours, *others = values
    return [title, f"{ours:.2f} {unit}", *(f"{each:.2f} {unit} ({each / ours:.2f})" for each in others)]


def compare(names: tuple[str, ...], ranks: int, lengths: list[int], rounds: int) -> None:
    rows = []
    for tokens, times in zip(lengths, ash.launch(seconds, names, lengths, rounds, ranks=ranks, timeout=1800)[0]):
        peaks = [max(ash.launch(peak_gigabytes, name, tokens, ranks=ranks, timeout=900)) for name in names]
        rows += [row(f"Step of {tokens} tokens a rank", "s", times), row("Its peak memory", "GB", peaks)]
    print_table(["Job", *names], rows)


if __name__ == "__main__":
    torch.set_num_threads(2)
    compare(SHARDED, 2, [128, 512], 5)
    first, second = ash.launch(state_bytes, (3, 1), ranks=2, timeout=600)
    print(f"With shares of 3 and 1, the ranks' parameters and moments are as {first / second:.3f} to 1.\n")
    quantized_folder("1.7B")
    compare(ADAPTED, 1, [256], 3)
