"""The command line."""

COMMANDS = {
    "fit": ("fit:main", "train a model, or resume an interrupted run"),
    "validate": ("score:validate", "score a checkpoint or a pretrained model on a corpus's validation split"),
    "test": ("score:test", "score a checkpoint or a pretrained model on a corpus's test split"),
    "generate": ("generate:generate", "continue a prompt, or each prompt of a file"),
    "chat": ("generate:chat", "talk to a model"),
    "inspect": ("inspect:inspect", "show what a config will train on"),
    "prepare": ("inspect:prepare", "tokenise a corpus ahead of training"),
    "check": ("check:main", "test an architecture for leaks and other faults"),
    "compare": ("compare:main", "train configs, or values of an option, on equal terms, and report"),
    "harness": ("harness:main", "run lm-evaluation-harness tasks"),
    "export": ("export:export", "write a checkpoint in Hugging Face's format, or as GGUF"),
    "convert": ("export:convert", "make a checkpoint from the stand-alone GCLM script's files"),
    "dashboard": ("dashboard:main", "save a W&B workspace"),
}
"""Each command's function, as MODULE:NAME under `commands/`, and its purpose. Only the one that runs is imported."""
