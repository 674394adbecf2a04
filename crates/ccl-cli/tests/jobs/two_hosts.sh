#!/bin/sh
# Runs a job on two hosts, by hand and under `ccl run`. It needs namespaces of its own.
# The arguments are a `ccl` command. As on Debian, the host `head` maps its own name to 127.0.1.1.
echo '127.0.1.1 head' > hosts.head
echo '10.9.0.1 head' > hosts.other
export MASTER_ADDR=head MASTER_PORT=29500 WORLD_SIZE=3 CCL_SECRET=test

# With its own process ids, the other host shares no memory with this one.
unshare --net --pid --fork --kill-child --mount-proc sh -ec '
    mount --bind hosts.other /etc/hosts
    ip link add name other type veth peer name first netns /proc/self/fd/3
    ip address add 10.9.0.2/24 dev other
    ip link set dev other up
    ip link set lo up
    RANK=1 "$@"
    "$1" run -n 1 --nnodes 2 --node-rank 1 --master-addr head --master-port 29501 -- "$@"
    MASTER_PORT=29502 RANK=1 "$@"
    "$1" store --listen 10.9.0.2:29503 > listening &
    MASTER_ADDR=10.9.0.2 MASTER_PORT=29503 RANK=1 "$@"
    until [ -e finished ]; do sleep 0.05; done
' sh "$@" 3< /proc/$$/ns/net &
other=$!

mount --bind hosts.head /etc/hosts
until ip link set dev first up 2> /dev/null; do kill -0 $other; sleep 0.05; done
ip address add 10.9.0.1/24 dev first
ip link set lo up
# An address that the other host cannot reach, and that a guess would pick.
ip address add 10.8.0.1/24 dev lo
RANK=2 "$@" &
RANK=0 "$@"
wait $!
"$1" run -n 2 --nnodes 2 --node-rank 0 --master-addr head --master-port 29501 -- "$@"
# With an interface named, the store listens only there, or is found on the other host.
export CCL_SOCKET_IFNAME=first MASTER_PORT=29502
RANK=0 "$@" &
until grep -q '0100090A:733E 00000000:0000 0A' /proc/net/tcp; do kill -0 $!; sleep 0.05; done
RANK=2 "$@"
wait $!
until [ -s listening ]; do kill -0 $other; sleep 0.05; done
export MASTER_ADDR=10.9.0.2 MASTER_PORT=29503
RANK=2 "$@" &
RANK=0 "$@"
wait $!
touch finished
wait $other
