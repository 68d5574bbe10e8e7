#!/usr/bin/env bash
# Runs gpu-headroom's hardware checks on this machine. It needs neither Rust nor a network.
set -uo pipefail

steps=(devices conformance stress bench-driver bench-pool nearest cudarc_kernel topk_sweep pytorch)
usage="usage: run [--out DIR] [STEP ...]
The steps, all by default: ${steps[*]}
Each writes its log to DIR, ./results by default. HEADROOM_BACKEND chooses among accelerators."

out=results
chosen=()
while (($#)); do
    if [[ $1 == --out && $# -ge 2 ]]; then
        out=$2
        shift
    elif [[ " ${steps[*]} " == *" $1 "* ]]; then
        chosen+=("$1")
    elif [[ $1 == --help || $1 == -h ]]; then
        echo "$usage"
        exit 0
    else
        printf 'run: cannot use "%s"\n%s\n' "$1" "$usage" >&2
        exit 2
    fi
    shift
done
((${#chosen[@]})) || chosen=("${steps[@]}")
mkdir -p -- "$out" || exit 2

bundle=$(dirname -- "$(readlink -f -- "$0")")
PATH=$bundle/bin:$PATH
export HEADROOM_STAND_IN_DIR=$bundle/stand-in

devices=$(gpu-headroom devices) || exit 2
gpu=$(grep -v -e stand-in -e 'on the CPU' <<<"$devices" | grep -oP -m1 "^(${HEADROOM_BACKEND:-cuda|rocm|ascend|opencl})(?=:0 )")
if [[ -z $gpu && -n ${HEADROOM_BACKEND:-} ]]; then
    printf 'run: HEADROOM_BACKEND names no device that is here:\n%s\n' "$devices" >&2
    exit 2
fi

readonly SKIPPED=77
skip() {
    echo "skipped: $1"
    exit $SKIPPED
}

step() {
    case $1 in
    devices) echo "$devices" ;;
    # One process at a time, since some cases fill the device.
    conformance) xtask conformance --backend "${gpu:-cuda}" --jobs 1 --junit "$out/conformance.xml" ;;
    stress) xtask stress --backend "${gpu:-cuda}" --jobs 1 ;;
    bench-pool) xtask bench-pool ;;
    bench-driver)
        [[ $gpu == cuda ]] || skip "no NVIDIA device"
        xtask bench-driver
        ;;
    nearest)
        [[ ${gpu:-cuda} =~ cuda|opencl ]] || skip "it has no kernels for $gpu"
        nearest --backend "${gpu:-host}"
        ;;
    cudarc_kernel)
        [[ $gpu == cuda ]] || skip "no NVIDIA device"
        cudarc_kernel
        ;;
    topk_sweep)
        [[ -n $gpu ]] || skip "no accelerator"
        topk_sweep --backend "$gpu"
        ;;
    pytorch)
        [[ $gpu == cuda ]] || skip "no NVIDIA device"
        local wheels=("$bundle"/python/*.whl)
        [[ -f ${wheels[0]} ]] || skip "the bundle has no Python package"
        python3 -c 'import torch' || skip "python3 has no torch"
        python3 -m zipfile --extract "${wheels[0]}" "$out/site" &&
            PYTHONPATH=$out/site${PYTHONPATH:+:$PYTHONPATH} python3 "$bundle/python/compare_allocators.py"
        ;;
    esac
}

status=0
summary="On ${gpu:-no accelerator: the host and a stand-in driver, which say nothing about hardware}"
for name in "${chosen[@]}"; do
    echo "== $name"
    SECONDS=0
    step "$name" 2>&1 | tee "$out/$name.log"
    case ${PIPESTATUS[0]} in
    0) result="passed in $SECONDS s" ;;
    "$SKIPPED") result=$(tail -n1 "$out/$name.log") ;;
    *) result="FAILED after $SECONDS s" status=1 ;;
    esac
    summary+=$(printf '\n%-14s %s' "$name" "$result")
done
echo
tee "$out/summary.txt" <<<"$summary"
exit $status
