// Bad arguments.
#include "client.h"

#define INVALID(call, text) REFUSED(call, ncclInvalidArgument, text)

CASE(the_version_and_the_texts_need_no_communicator, ONE_PROCESS) {
    int version = 0, twin = 0;
    OK(ncclGetVersion(&version));
    OK(pncclGetVersion(&twin));
    CHECK(version / 100 == NCCL_VERSION_CODE / 100 && twin == version);
    CHECK(!strcmp(ncclGetLastError(NULL), ""));
    CHECK(!strcmp(ncclGetErrorString(ncclSuccess), "no error"));
    CHECK(strstr(ncclGetErrorString(ncclInvalidArgument), "invalid argument"));
    for (int status = 1; status <= ncclNumResults; status++) {
        CHECK(strcmp(ncclGetErrorString(status), ncclGetErrorString(status - 1)));
    }
    CHECK(!strcmp(ncclGetErrorString(-1), ncclGetErrorString(ncclNumResults)));
}

CASE(a_bad_init_is_refused_at_once, ONE_PROCESS) {
    ncclComm_t comm = (ncclComm_t)&comm, comms[2];
    ncclUniqueId id, blank = {0};
    ncclConfig_t unset = {0}, odd = NCCL_CONFIG_INITIALIZER;
    odd.blocking = 2;
    setenv("NCCL_SOCKET_IFNAME", "=l", 1);
    INVALID(ncclGetUniqueId(&id), "NCCL_SOCKET_IFNAME");
    setenv("NCCL_SOCKET_IFNAME", "=none,lo", 1);
    OK(ncclGetUniqueId(&id));
    INVALID(ncclGetVersion(NULL), "version is null");
    INVALID(ncclGetUniqueId(NULL), "uniqueId is null");
    INVALID(ncclMemAlloc(NULL, 8), "ptr is null");
    INVALID(ncclCommInitRank(NULL, 1, id, 0), "is null");
    INVALID(ncclCommInitRank(&comm, 0, id, 0), "nranks is 0");
    CHECK(comm == NULL);
    INVALID(ncclCommInitRank(&comm, 1 << 30, id, 0), "nranks is");
    INVALID(ncclCommInitRank(&comm, 2, id, 2), "rank 2");
    INVALID(ncclCommInitRank(&comm, 2, id, -1), "rank is -1");
    INVALID(ncclCommInitRank(&comm, 1, blank, 0), "not a ccl id");
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &unset), "NCCL_CONFIG_INITIALIZER");
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &odd), "blocking is 2");
    INVALID(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), "commIds is null");
    INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "nId is 0");
    INVALID(ncclCommInitAll(NULL, 1, NULL), "comm is null");
    INVALID(ncclCommInitAll(comms, -1, NULL), "ndev is -1");
    INVALID(ncclCommInitAll(comms, 2, ((int[]){0, -1})), "devlist is -1");
    if (runtime != HOST) {
        REFUSED(ncclCommInitAll(comms, 2, ((int[]){0, 999})), ncclSystemError, "no GPU 999");
    }
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group");
    OK(ncclCommFinalize(NULL));
    OK(ncclCommDestroy(NULL));
    OK(ncclCommAbort(NULL));
}

static void bad_communicator(ncclComm_t comm, const char *text) {
    int number = 1;
    ncclComm_t made;
    ncclResult_t state;
    void *handle;
    INVALID(ncclCommCount(comm, &number), text);
    INVALID(ncclCommUserRank(comm, &number), text);
    INVALID(ncclCommCuDevice(comm, &number), text);
    INVALID(ncclCommGetAsyncError(comm, &state), text);
    INVALID(ncclCommSplit(comm, 0, 0, &made, NULL), text);
    INVALID(ncclCommShrink(comm, &number, 1, &made, NULL, 0), text);
    INVALID(ncclCommRegister(comm, &number, 4, &handle), text);
    INVALID(ncclCommDeregister(comm, &number), text);
    INVALID(ncclAllGather(&number, &number, 1, ncclInt, comm, stream), text);
}

CASE(a_refused_call_leaves_the_communicator_as_it_was, EACH_RANK) {
    ncclComm_t comm = join(), made;
    int *x = values(rank, 64), other = (rank + 1) % world;
    void *handle;
    bad_communicator(NULL, "comm is null");
    bad_communicator((ncclComm_t)&handle, "is no communicator");
    INVALID(ncclCommCount(comm, NULL), "count is null");
    INVALID(ncclCommUserRank(comm, NULL), "rank is null");
    INVALID(ncclCommCuDevice(comm, NULL), "device is null");
    INVALID(ncclCommGetAsyncError(comm, NULL), "asyncError is null");
    INVALID(ncclCommSplit(comm, 0, 0, NULL, NULL), "is null");
    INVALID(ncclCommShrink(comm, NULL, 1, &made, NULL, 0), "excludeRanksList is null");
    INVALID(ncclCommShrink(comm, &rank, 1, &made, NULL, NCCL_SHRINK_ABORT), "cannot exclude");
    INVALID(ncclCommShrink(comm, &world, 1, &made, NULL, 0), "cannot exclude");
    INVALID(ncclCommShrink(comm, &other, 1, &made, NULL, 2), "shrinkFlags");
    INVALID(ncclCommRegister(comm, NULL, 4, &handle), "buff is null");
    INVALID(ncclCommWindowRegister(comm, x, 4, NULL, 0), "is null");

    INVALID(ncclAllReduce(NULL, x, 8, ncclInt, ncclSum, comm, stream), "sendbuff is null");
    INVALID(ncclRecv(NULL, 8, ncclInt, other, comm, stream), "recvbuff is null");
    INVALID(ncclAllReduce(x, x, 8, ncclNumTypes, ncclSum, comm, stream), "ncclDataType_t");
    INVALID(ncclSend(x, 8, -1, other, comm, stream), "ncclDataType_t");
    INVALID(ncclAllReduce(x, x, 8, ncclInt, ncclNumOps, comm, stream), "ncclRedOp_t");
    INVALID(ncclBcast(x, 8, ncclInt, world, comm, stream), "root");
    INVALID(ncclSend(x, 8, ncclInt, -1, comm, stream), "peer");
    INVALID(ncclAllReduce(x, x + 1, 8, ncclInt, ncclSum, comm, stream), "overlaps");
    INVALID(ncclAllGather(x, x, -1, ncclInt, comm, stream), "longer than memory");
    if (runtime == HOST) INVALID(ncclBcast(x, 8, ncclInt, 0, comm, (void *)x), "null stream");

    // One refusal drops the whole group.
    OK(ncclGroupStart());
    OK(ncclAllReduce(x, x, 8, ncclInt, ncclSum, comm, stream));
    INVALID(ncclSend(NULL, 8, ncclInt, other, comm, stream), "sendbuff is null");
    INVALID(ncclGroupEnd(), "ncclGroupEnd: sendbuff is null");

    ncclRedOp_t op;
    INVALID(ncclCommRevoke(comm, 1), "revokeFlags");
    INVALID(ncclRedOpCreatePreMulSum(NULL, x, ncclInt, ncclScalarDevice, comm), "op is null");
    INVALID(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt, ncclScalarDevice, comm), "scalar is null");
    INVALID(ncclRedOpCreatePreMulSum(&op, x, ncclInt, 2, comm), "residence is 2");
    INVALID(ncclRedOpDestroy(ncclSum, comm), "ncclRedOp_t");
    OK(ncclRedOpCreatePreMulSum(&op, &other, ncclInt, ncclScalarHostImmediate, comm));
    INVALID(ncclAllReduce(x, x, 8, ncclFloat, op, comm, stream), "created for i32");
    OK(ncclRedOpDestroy(op, comm));
    INVALID(ncclAllReduce(x, x, 8, ncclInt, op, comm, stream), "was destroyed");

    // A simulated group is not run.
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclAllReduce(x, x, 8, ncclInt, ncclSum, comm, stream));
    OK(ncclGroupSimulateEnd(&simulation));
    CHECK(simulation.estimatedTime == NCCL_UNDEF_FLOAT);

    EXPECT(x, 64, value(rank, i));
    expect_sum(comm);
    OK(ncclCommDestroy(comm));
    bad_communicator(comm, "was destroyed");
}
