#!/bin/sh
# Runs the C client, $1, on two hosts. It needs network, mount and PID namespaces of its own,
# whose end also ends the processes that it leaves.
client=$1
export HOME="$PWD"
mkfifo id ready

# An empty /etc in front of the real one, for a nccl.conf of our own.
mkdir etc
mount --bind etc /etc

unshare --net sh -c 'echo > ready; exec sleep 300' > /dev/null 2>&1 &
holder=$!
read -r _ < ready
# With its own process ids, the other host shares no memory with this one.
other() { nsenter --target $holder --net unshare --pid --fork --kill-child --mount-proc "$@"; }

# link NAME HERE THERE: joins the hosts. Without THERE the link leads nowhere.
link() {
    ip link add name "$1" type veth peer name "$1" netns $holder
    # shellcheck disable=SC2086 # the address may be followed by a flag
    ip address add $2 dev "$1"
    # shellcheck disable=SC2086
    [ -z "${3-}" ] || other ip address add $3 dev "$1"
    ip link set dev "$1" up
    other ip link set dev "$1" up
    until ip link show dev "$1" | grep -q 'state UP'; do sleep 0.05; done
    until other ip link show dev "$1" | grep -q 'state UP'; do sleep 0.05; done
}

# job WHAT [FIFO]: runs a rank on each host.
job() {
    echo "$1"
    shift
    other "$client" 2 --rank 1 "$@" &
    "$client" 2 --rank 0 "$@"
    wait $!
}

ip link set lo up
other ip link set lo up
link near0 169.254.0.1/16 169.254.0.2/16
job 'a link-local address serves if there is no other' id

other ip address flush dev near0
link docker0 172.17.0.1/16
link virbr0 192.168.122.1/24
link eth0 10.9.0.1/24 10.9.0.2/24
job 'no variable is needed' id

# From here on, a job works only if it keeps off eth0.
other ip address flush dev eth0
link ib0 10.8.0.1/24 10.8.0.2/24
job 'InfiniBand comes first' id

other ip address flush dev ib0
link good0 10.7.0.1/24 10.7.0.2/24
echo NCCL_SOCKET_IFNAME=good > /etc/nccl.conf
job '/etc/nccl.conf is read' id
echo NCCL_SOCKET_IFNAME=eth0 > /etc/nccl.conf
echo NCCL_SOCKET_IFNAME=^ib,eth > .nccl.conf
job "the user's file comes before that" id
echo NCCL_SOCKET_IFNAME=eth0 > .nccl.conf
(export NCCL_SOCKET_IFNAME='=good,good0' && job 'the environment comes before the files' id)
(export NCCL_SOCKET_IFNAME=eth0 CCL_SOCKET_IFNAME=good0 && job 'our variable comes first' id)
rm .nccl.conf /etc/nccl.conf

link six0 'fd00::1/64 nodad' 'fd00::2/64 nodad'
(export NCCL_SOCKET_FAMILY=AF_INET6 && job 'the family is followed' id)

export NCCL_COMM_ID=10.7.0.1:29500
job 'an id with a fixed address carries a secret' id
(export CCL_SECRET=shared && job 'with a shared secret, each rank may make that id')

echo 'a rank with neither is kept out'
"$client" 2 --rank 0 2> /dev/null &
other "$client" 2 --rank 1 2>&1 | grep -q 'refused the secret; CCL_SECRET'
