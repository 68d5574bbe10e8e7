"""Failures as libraries word them, and a step that has room for so many items."""

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
DISGUISE = (
    "run_func_( container_handle_, input_handles.data(), input_handles.size()) API call failed "
    "at /pytorch/torch/csrc/inductor/aoti_runner/model_container_runner.cpp, line 145"
)
SHAPES = "mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)"


class Doubler:
    def __init__(self, room, message=OUT_OF_MEMORY):
        self.room, self.message, self.sizes = room, message, []

    def __call__(self, batch):
        self.sizes.append(len(batch))
        if len(batch) > self.room:
            raise RuntimeError(self.message)
        return [item * 2 for item in batch]
