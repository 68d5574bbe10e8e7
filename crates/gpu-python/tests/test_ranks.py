def test_two_gloo_ranks_on_loopback(python):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = python(*torchrun, *rendezvous, "-m", "ranks", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "rank 0 passed" in done.stdout and "rank 1 passed" in done.stdout
