"""Checks that need only torch."""

import copy
import math
import resource
import threading

import torch
import torch.nn.functional as F
from checking import MIB, measured, near, run
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

WIDE = 2048
LAYER = WIDE * WIDE * 4


def layers(count=4):
    return nn.Sequential(*(nn.Linear(WIDE, WIDE, bias=False) for _ in range(count))).cuda()


def rows(count, **options):
    return torch.randn(count, WIDE, device="cuda", **options)


def check_the_script_sees_the_named_card():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert "A100" in torch.cuda.get_device_name() and torch.cuda.is_bf16_supported()
    assert type(rows(1)) is torch.Tensor and rows(1).device == torch.device("cuda:0")
    torch.cuda.synchronize()
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    torch.randn(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1))


def check_moving_a_module_keeps_ties_and_earlier_optimizers():
    model = nn.Sequential(nn.Linear(WIDE, WIDE, bias=False), nn.Linear(WIDE, WIDE, bias=False))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    with measured() as use:
        model.cuda()(rows(1)).sum().backward()
        optimizer.step()
    assert use.kept == 4 * LAYER


def check_autocast_halves_activations():
    model, x = layers(), rows(8 * WIDE, dtype=torch.bfloat16)
    with measured() as use, torch.autocast("cuda", torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    near(use.peak, 4 * (8 * LAYER + LAYER) // 2)


def check_no_grad_caches_casts_and_inference_mode_does_not():
    model, x = layers(16), rows(1)
    with measured() as cached, torch.no_grad(), torch.autocast("cuda"):
        model(x)
    with measured() as uncached, torch.inference_mode(), torch.autocast("cuda"):
        model(x)
    near(cached.peak, 16 * LAYER // 2)
    near(uncached.peak, LAYER // 2)


def check_attention_keeps_no_scores_unless_torch_would():
    def peak(dtype, **options):
        q = torch.randn(1, 8, 4096, 64, device="cuda", dtype=dtype, requires_grad=True)
        with measured() as use:
            F.scaled_dot_product_attention(q, q, q, **options).sum().backward()
        return use.peak

    scores = 8 * 4096 * 4096 * 4
    mask = torch.ones(4096, 4096, dtype=torch.bool, device="cuda")
    assert peak(torch.bfloat16, is_causal=True) < scores / 8
    assert peak(torch.float32) < scores / 8
    assert 4096 * 4096 * 2 < peak(torch.float16, attn_mask=mask) < scores / 4
    assert peak(torch.float64) > 2 * scores
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert peak(torch.bfloat16) > scores


def check_optimizers_take_the_foreach_path():
    def step_peak(**options):
        model = layers(8)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        model(rows(1)).sum().backward()
        with measured() as use:
            optimizer.step()
        return use.peak

    near(step_peak(), 3 * 8 * LAYER)
    near(step_peak(fused=True), 2 * 8 * LAYER)
    assert step_peak(foreach=False) < (2 * 8 + 4) * LAYER


def check_the_scaler_lets_the_optimizer_step():
    model, scaler = layers(1), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters())
    with torch.autocast("cuda"):
        loss = model(rows(1)).sum()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state and scaler.get_scale() == 65536 and math.isfinite(norm)


def check_checkpointing_drops_activations():
    blocks, x = [layers(4) for _ in range(4)], rows(16 * WIDE, requires_grad=True)
    for use_reentrant in (False, True):
        with measured() as use:
            y = x
            for block in blocks:
                y = checkpoint(block, y, use_reentrant=use_reentrant)
        near(use.kept, 4 * 16 * LAYER)
        y.sum().backward()
        del y


def check_small_host_tensors_are_real():
    widths = torch.round(torch.pow(2.5, torch.arange(4.0)) * 48 / 8).int() * 8
    assert widths.tolist() == [48, 120, 304, 752]
    assert (torch.arange(3) * 0.5).dtype == torch.float32
    assert (torch.ones(2, dtype=torch.half) * 0.1).dtype == torch.half
    assert (torch.tensor(3, dtype=torch.int32) + 1).dtype == torch.int32
    assert (1 - torch.tensor([0.25])).item() == 0.75


def check_masks_and_counters_keep_their_values_on_the_card():
    mask = (torch.arange(1000) < 300).cuda()
    assert mask.sum().item() == 300 and not mask.all()
    assert rows(1000)[mask].shape == (300, WIDE)
    assert torch.masked_select(rows(1000)[:, 0], mask).shape == (300,)
    counts = torch.zeros(3, dtype=torch.long, device="cuda")
    counts[1:] += 2
    assert counts.tolist() == [0, 2, 2] and counts.unique().tolist() == [0, 2]
    assert rows(3).repeat_interleave(counts, 0).shape == (4, WIDE)


def check_invented_values_look_like_a_healthy_run():
    y = layers(1)(rows(512))
    assert torch.isfinite(y).all() and not y.isnan().any() and torch.isfinite(y.mean())
    assert y[y > 5].shape == y[y < 5].shape == (512 * WIDE,)
    assert y[0, :4][y[0, :4] < 0].shape == (4,)
    load = torch.bincount(y[:, :8].topk(2).indices.flatten())
    assert load.tolist() == [128] * 8


def check_a_model_on_the_host_takes_no_memory():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8)))
    nn.init.trunc_normal_(model[0].weight)
    model[1].weight.data = torch.randn(8192, 8192) / 90
    with measured() as use:
        copies = [copy.deepcopy(model).bfloat16().cuda()]
        copies.append(copy.deepcopy(copies[0]))
    near(use.kept, 2 * 8 * 8192 * 8192 * 2)
    copies[0].cpu()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 * 1024


def check_a_model_left_on_the_host_fails_as_it_would():
    try:
        nn.Linear(WIDE, 1)(rows(1))
    except RuntimeError as error:
        assert "same device" in str(error)
    else:
        raise AssertionError


def check_other_threads_reach_the_card():
    made = []
    with measured() as use:
        thread = threading.Thread(target=lambda: made.append(torch.ones(MIB).to("cuda")))
        thread.start()
        thread.join()
    assert use.kept == 4 * MIB


def check_resizing_and_out_arguments_allocate():
    x, out = rows(WIDE), torch.empty(0, device="cuda")
    with measured() as use:
        torch.add(x, 1, out=out)
    assert out.shape == x.shape and use.kept == LAYER
    with measured() as use:
        out.untyped_storage().resize_(0)
    assert use.kept == -LAYER


def check_convolutions_take_a_workspace_unless_pointwise():
    x = torch.randn(64, 64, 32, 32, device="cuda")
    for size, tensors in ((3, 3), (1, 1)):
        convolution = nn.Conv2d(64, 64, size, padding="same").cuda()
        with measured() as use, torch.no_grad():
            convolution(x)
        near(use.peak, tensors * 16 * MIB)


def check_channels_last_goes_through_a_convolution():
    x = torch.randn(2, 8, 16, 16, device="cuda").to(memory_format=torch.channels_last)
    y = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).cuda()(x)
    assert y.is_contiguous(memory_format=torch.channels_last)


def check_a_triton_kernel_leaves_its_outputs_unknown():
    import triton

    @triton.jit
    def square(numbers):
        pass

    numbers = torch.full((1,), 3.0, device="cuda")
    square[1,](numbers)
    assert numbers.item() != 3


def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def trainee():
    model = layers(1)
    return model, torch.optim.Adam(model.parameters())


def check_a_loader_with_workers_ends_early_with_its_largest_batch():
    model, optimizer = trainee()
    lengths = [8 + index % 5 for index in range(3000)]
    lengths[2500] = 500
    loader = DataLoader(
        lengths, None, collate_fn=lambda n: torch.ones(n, WIDE), num_workers=2, pin_memory=True
    )
    seen = []
    for batch in loader:
        train(model, optimizer, batch.pin_memory().to("cuda", non_blocking=True))
        seen.append(len(batch))
    assert len(seen) < 10 and max(seen) == 500


def check_a_script_that_calls_next_gets_every_batch_it_asks_for():
    model, optimizer = trainee()
    batches = iter(DataLoader(TensorDataset(torch.ones(5000, WIDE))))
    for _ in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10):
        train(model, optimizer, next(batches)[0].cuda())


def check_endless_loops_end_and_periodic_branches_run():
    model, optimizer = trainee()
    step = evaluations = 0
    while True:
        step += 1
        train(model, optimizer, rows(4))
        if step % 5000 == 0:
            evaluations += 1
    assert step < 10 and evaluations == 1


def check_accumulation_is_not_cut_before_its_update():
    model, optimizer = trainee()
    pending = 0
    for _ in range(10**6):
        model(rows(4)).sum().backward()
        pending += 1
        if pending == 20:
            optimizer.step()
            pending = 0
    assert optimizer.state


def check_a_loop_over_layers_is_not_cut():
    stack = [nn.Linear(8, 8).cuda() for _ in range(40)]
    x, ran = torch.ones(8, device="cuda"), 0
    with torch.no_grad():
        for layer in iter(layer for layer in stack):
            x, ran = layer(x), ran + 1
    assert ran == 40


def check_what_a_long_loop_keeps_is_counted_to_its_end():
    model = layers(1)
    with measured() as use, torch.no_grad():
        outputs = [model(rows(1)) for _ in range(10**6)]
    assert len(outputs) < 100
    near(use.kept, 10**6 * WIDE * 4)
    with measured() as use:
        del outputs
    near(-use.kept, 10**6 * WIDE * 4)


def check_a_growing_sequence_runs_to_its_length():
    model, x = layers(1), rows(1)
    with torch.no_grad():
        for _ in range(300):
            x = torch.cat([x, model(x)[-1:]])
    assert len(x) == 301


run(globals())
