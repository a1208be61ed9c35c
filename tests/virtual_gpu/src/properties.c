/* What a card says about itself. The limits follow from its compute capability. */
#include <stdio.h>

#include "runtime.h"

static int capability(const struct card *card) { return 10 * card->major + card->minor; }

static int threads_per_multiprocessor(const struct card *card) {
    switch (capability(card)) {
    case 75: return 1024;
    case 86: case 87: case 89: case 120: return 1536;
    default: return 2048;
    }
}

static int shared_kib_per_multiprocessor(const struct card *card) {
    switch (capability(card)) {
    case 70: return 96;
    case 75: return 64;
    case 80: case 87: return 164;
    case 90: case 100: return 228;
    default: return 100;
    }
}

/* The runtime and the driver number their attributes alike. Those not listed read as 0. */
int attribute_of(const struct card *card, int attribute) {
    int shared = shared_kib_per_multiprocessor(card) << 10;
    int reserved = card->major >= 8 ? 1024 : 0;
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card->major;
    case cudaDevAttrComputeCapabilityMinor: return card->minor;
    case cudaDevAttrMultiProcessorCount: return card->multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return threads_per_multiprocessor(card);
    case cudaDevAttrMaxBlocksPerMultiprocessor:
        return threads_per_multiprocessor(card) == 2048 ? 32 : 16;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared - reserved;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared;
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved;
    case cudaDevAttrL2CacheSize: return 50 * MIB;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrClockRate: return card->max_sm_clock_mhz * 1000;
    case cudaDevAttrMemoryClockRate: return card->memory_clock_mhz * 1000;
    case cudaDevAttrPciBusId: return card - machine->cards + 1;
    case cudaDevAttrComputeMode:
        return card->exclusive ? cudaComputeModeExclusiveProcess : cudaComputeModeDefault;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch: return 1;
    default: return 0;
    }
}

void parse_uuid(const struct card *card, char bytes[16]) {
    const char *digits = card->uuid + strlen("GPU");
    memset(bytes, 0, 16);
    for (int n = 0; n < 16; n++, digits += 2) {
        digits += *digits == '-';
        if (sscanf(digits, "%2hhx", (unsigned char *)&bytes[n]) != 1) return;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    LOCKED;
    struct card *card;
    TRY(start_runtime());
    TRY(find_card(device, &card));
    *value = attribute_of(card, attribute);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    LOCKED;
    struct card *card;
    TRY(start_runtime());
    TRY(find_card(device, &card));
#define GET(name) attribute_of(card, cudaDevAttr##name)
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = card->total_bytes,
        .major = card->major,
        .minor = card->minor,
        .multiProcessorCount = card->multiprocessors,
        .maxThreadsPerMultiProcessor = GET(MaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = GET(MaxBlocksPerMultiprocessor),
        .maxThreadsPerBlock = GET(MaxThreadsPerBlock),
        .maxThreadsDim = {GET(MaxBlockDimX), GET(MaxBlockDimY), GET(MaxBlockDimZ)},
        .maxGridSize = {GET(MaxGridDimX), GET(MaxGridDimY), GET(MaxGridDimZ)},
        .warpSize = GET(WarpSize),
        .regsPerBlock = GET(MaxRegistersPerBlock),
        .regsPerMultiprocessor = GET(MaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = GET(MaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = GET(MaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = GET(MaxSharedMemoryPerMultiprocessor),
        .reservedSharedMemPerBlock = GET(ReservedSharedMemoryPerBlock),
        .l2CacheSize = GET(L2CacheSize),
        .memoryBusWidth = GET(GlobalMemoryBusWidth),
        .pciBusID = GET(PciBusId),
        .unifiedAddressing = GET(UnifiedAddressing),
        .concurrentKernels = GET(ConcurrentKernels),
        .cooperativeLaunch = GET(CooperativeLaunch),
    };
#undef GET
    strcpy(properties->name, card->name);
    parse_uuid(card, properties->uuid.bytes);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    int bus;
    TRY(cudaDeviceGetAttribute(&bus, cudaDevAttrPciBusId, device));
    snprintf(id, size, "0000:%02X:00.0", bus);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = false;
    return cudaSuccess;
}
