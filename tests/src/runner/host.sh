#!/bin/sh
# Plugs a host named $0 into the switch, whose network is descriptor 3, and runs its ranks.
# Arguments: the ranks' program, ADDRESS/BITS, and the ranks.
set -eu
program=$1 address=$2
shift 2
hostname "$0"
ip link set dev lo up
ip link add name eth0 type veth peer name "$0" netns /proc/self/fd/3
nsenter --net=/proc/self/fd/3 ip link set dev "$0" master switch up
case $address in
    *:*) ip address add "$address" dev eth0 nodad ;;
    *) ip address add "$address" dev eth0 ;;
esac
ip link set dev eth0 up

pids=
for rank; do
    RANK=$rank LOCAL_RANK=$((rank - $1)) LOCAL_WORLD_SIZE=$# "$program" 3<&- &
    pids="$pids $!"
done
# Nothing here tells a rank that another has ended.
for pid in $pids; do wait "$pid" || failed=$?; done
exit "${failed:-0}"
