"""The command line."""

COMMANDS = {
    "fit": "train a model, or resume an interrupted run",
    "validate": "score a checkpoint or a pretrained model on a corpus's validation split",
    "test": "the same, on the test split",
    "generate": "continue a prompt, or each prompt of a file",
    "chat": "talk to a model",
    "inspect": "show what a config will train on",
    "prepare": "tokenise a corpus ahead of training",
    "check": "test an architecture for leaks and other faults",
    "compare": "train several configs on equal terms, and report",
    "harness": "run lm-evaluation-harness tasks",
    "export": "write a checkpoint in Hugging Face's format",
    "convert": "make a checkpoint from the stand-alone GCLM script's files",
    "dashboard": "save a W&B workspace",
}
