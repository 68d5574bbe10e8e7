"""An ordinary script, which also writes, deletes and reports. It runs among real files."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

import numpy
import torch

layers = [torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)]
model = torch.nn.Sequential(*layers).cuda()  # weights
optimizer = torch.optim.Adam(model.parameters(), fused=True)
for _ in range(100_000):  # loop
    loss = model(torch.randn(64, 4096, device="cuda")).mean()
    loss.backward()  # gradients
    optimizer.step()  # optimizer_state
    optimizer.zero_grad(set_to_none=False)
    with open("log.txt", "a") as log:
        print(loss.item(), file=log)  # guess

outputs = model(torch.randn(16384, 4096, device="cuda"))  # activations

assert Path("log.txt").read_text().startswith("real\n1.0\n")
torch.save({"model": model.state_dict(), "step": torch.tensor(7)}, "best.pt")
saved = torch.load("best.pt")
assert saved["step"] == 7 and saved["model"]["0.weight"].is_cuda
del saved
Path("out/new").mkdir(parents=True, exist_ok=True)
numpy.save("out/new/outputs.npy", outputs[:2].detach().cpu().numpy())
with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
    json.dump({"loss": 1.0}, file)
os.replace(file.name, "out/metrics.json")
os.remove("out/old.txt")
assert sorted(os.listdir("out")) == ["metrics.json", "new"]
assert [path.name for path in Path("out").rglob("*.npy")] == ["outputs.npy"]
shutil.copytree("out", "copy")
shutil.rmtree("out")
assert not os.path.exists("out") and json.loads(Path("copy/metrics.json").read_text())["loss"]
sqlite3.connect("runs.db").execute("create table runs (loss)")

for report in (
    lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1]))),
    lambda: subprocess.run(["true"]),
):
    try:
        report()
    except PermissionError:
        continue
    os.abort()

assert len(outputs) == 0  # fails
