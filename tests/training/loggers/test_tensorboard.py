import shutil

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lm_lightning.training.loggers import TensorBoardLogger
from lm_lightning.training.run.folder import RunFolder
from tests.runs import ROOT


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def curve(folder, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in events(folder).Tensors(tag)]


def test_a_stored_run_that_resumes_early_shows_each_step_once(tmp_path):
    shutil.copy(ROOT / "tests/formats/run-1/events.out.tfevents.000000", tmp_path)
    first, _, _ = curve(tmp_path, "train/loss")
    logger = TensorBoardLogger(tmp_path)
    logger.open(RunFolder(tmp_path), 1, 128)
    logger.log_metrics({"train/loss": 2.0, "train/tokens": 256}, 2)
    logger.save()  # and no `close`, as after a kill
    assert curve(tmp_path, "train/loss") == [first, (256, 2.0)]


def test_the_first_two_groups_are_the_losses(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    scores = {f"{split}/{name}": 1.0 for split in ("train", "val") for name in ("loss", "bpb")}
    logger.log_metrics(scores | {"grad_norm": 2.0, "lr": 3.0, "train/tokens": 64}, 1)
    logger.close(None)
    assert sorted(events(tmp_path).Tags()["tensors"])[:4] == ["BPB/train", "BPB/val", "Loss/train", "Loss/val"]


def test_values_without_tokens_are_placed_at_the_tokens_of_their_step(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    logger.open(RunFolder(tmp_path), 0, 0)
    logger.log_metrics({"early": 1.0}, 9)
    logger.log_metrics({"train/loss": 2.0, "train/tokens": 640}, 10)
    logger.log_metrics({"late": 3.0}, 9)
    logger.log_metrics({"stepless": 4.0})
    logger.close(None)
    assert [curve(tmp_path, tag) for tag in ("early", "late", "stepless")] == [[(640, 1)], [(640, 3)], [(640, 4)]]


def test_the_hparams_tab_gets_the_config_under_the_names_of_the_flags(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    model = {"class_path": "my.Net", "init_args": {"optim": {"lr": 0.5}, "sizes": [1, 2], "tied": True, "path": None}}
    logger.log_hyperparams({"model": model})
    logger.close(None)
    content = events(tmp_path).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    shown = {name: value.string_value or value.number_value for name, value in values.items()}
    assert shown == {"model.class_path": "my.Net", "model.optim.lr": 0.5, "model.sizes": "[1, 2]", "model.tied": "True"}
