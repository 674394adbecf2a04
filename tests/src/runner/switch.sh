#!/bin/sh
# Joins hosts with a bridge, and waits for them. It runs in namespaces of its own.
# Arguments: the text of host.sh, the ranks' program, and for each host "ADDRESS/BITS RANK...".
set -eu
script=$1 program=$2
shift 2
ip link add name switch up type bridge mcast_snooping 0
exec 3< /proc/self/ns/net

index=0 pids=
for host; do
    # shellcheck disable=SC2086 # A host is several words.
    unshare --net --uts --pid --fork --mount-proc sh -c "$script" "host$index" "$program" $host &
    index=$((index + 1)) pids="$pids $!"
done
status=0
for pid in $pids; do wait "$pid" || status=$?; done
exit $status
