"""Lets a test see into the worker, through the files that the environment names."""

import os

import attnprep


def install():
    if path := os.environ.get("NO_GPU_LAUNCHES"):
        launch = attnprep.InProcess.launch

        def logged(self, *ops):
            with open(path, "a") as file:
                print(*(op.kind for op in ops), file=file)
            launch(self, *ops)

        attnprep.InProcess.launch = logged


def drafts(model):
    """Writes the draft model's outputs, a line for each pass. Random drafts are never accepted."""

    def write(module, inputs, output):
        with open(path, "a") as file:
            print(*output.flatten().tolist(), file=file)

    if model is not None and (path := os.environ.get("NO_GPU_DRAFTS")):
        model.register_forward_hook(write)
