import pytest

from tests.finetune.chats import tune, write_chat_model, write_colours
from tests.runs import FLOAT32, run


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours") / "colours.jsonl")


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, base, colours):
    """The folder of a LoRA run that has learnt to name the colours."""
    run_dir = tmp_path_factory.mktemp("tuned") / "run"
    run(
        *tune(
            run_dir,
            base,
            colours,
            "--model.lora.rank",
            16,
            "--val_every",
            60,
            "--data.batch_size",
            4,
            *FLOAT32,
            steps=120,
        )
    )
    return run_dir
