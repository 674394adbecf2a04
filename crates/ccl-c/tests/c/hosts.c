// How ranks find each other. `two_hosts.sh` runs one_rank in namespaces of its own.
#include <arpa/inet.h>
#include <sys/socket.h>

#include "client.h"

int one_rank(const char *id_file) {
    ncclUniqueId id;
    ncclComm_t comm, part;
    if (rank == 0 || !id_file) OK(ncclGetUniqueId(&id));
    if (id_file) {
        FILE *file = fopen(id_file, rank == 0 ? "w" : "r");
        CHECK(file && (rank == 0 ? fwrite(&id, sizeof id, 1, file) : fread(&id, sizeof id, 1, file)));
        fclose(file);
    }
    OK(ncclCommInitRank(&comm, world, id, rank));
    expect_sum(comm);
    OK(ncclCommSplit(comm, 0, -rank, &part, NULL));
    expect_sum(part);
    OK(ncclCommDestroy(part));
    OK(ncclCommDestroy(comm));
    return 0;
}

// Returns a port of loopback at which nothing can listen while this process lives.
static int occupied_port(void) {
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof at;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(probe, (void *)&at, length) && !getsockname(probe, (void *)&at, &length));
    return ntohs(at.sin_port);
}

// Nothing may listen at the address: neither a store of ours, which would have no secret, nor the
// vendor's library, which reads the variable too.
CASE(with_a_comm_id_each_rank_makes_the_id_for_itself, EACH_RANK) {
    ncclComm_t first = join(), comms[2];
    int port = occupied_port(), *shared = upload(&port, sizeof port);
    OK(ncclBcast(shared, 1, ncclInt, 0, first, stream));
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%d", *(int *)download(shared, sizeof port));
    OK(ncclCommDestroy(first));

    setenv("NCCL_COMM_ID", address, 1);
    for (int n = 0; n < 2; n++) {
        ncclUniqueId id;
        OK(ncclGetUniqueId(&id));
        OK(ncclCommInitRank(&comms[n], world, id, rank));
        expect_sum(comms[n]);
    }
    for (int n = 0; n < 2; n++) OK(ncclCommDestroy(comms[n]));
}
