/* A stand-in for NVML and for three calls of the CUDA driver. It proves decoding and error
 * handling, and nothing about a real GPU.
 *
 * It answers from a scenario of "key=value" lines, given to standin_set() or in $NVML_STANDIN.
 * A card's keys start with its index ("0.power=120000"). An absent key is "not supported",
 * "!15" is error 15, and "hang" blocks until the scenario changes. "0.all" overrides a card's keys.
 * Built with -DOLD_DRIVER, it lacks the symbols that newer drivers added. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE, TEXT = 256 };
typedef unsigned long long u64;
typedef intptr_t handle; /* the index plus one; MIG instances follow the cards */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char scenario[16384];
int standin_users, standin_gpm_samples;

void standin_set(const char *text) {
    pthread_mutex_lock(&lock);
    snprintf(scenario, sizeof scenario, "\n%s\n", text);
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void from_environment(void) {
    if (getenv("NVML_STANDIN")) standin_set(getenv("NVML_STANDIN"));
}

static int find(handle card, const char *key, char *value) {
    char needle[64];
    if (card) snprintf(needle, sizeof needle, "\n%d.%s=", (int)card - 1, key);
    else snprintf(needle, sizeof needle, "\n%s=", key);
    pthread_mutex_lock(&lock);
    const char *line = strstr(scenario, needle);
    if (line) sscanf(line + strlen(needle), "%255[^\n]", value);
    pthread_mutex_unlock(&lock);
    return line != NULL;
}

static int text(handle card, const char *key, char *value) {
    if (!standin_users && strncmp(key, "init", 4) && strncmp(key, "cuda_", 5)) return UNINITIALIZED;
    for (;; usleep(2000)) {
        if (!find(card, "all", value) && !find(card, key, value)) return NOT_SUPPORTED;
        if (strcmp(value, "hang")) return value[0] == '!' ? atoi(value + 1) : OK;
    }
}

#define READ(card, key)                       \
    char value[TEXT] = "";                    \
    int status = text(card, key, value);      \
    if (status) return status
#define NUMBER(function, key, type) \
    int function(handle card, type *out) { READ(card, key); *out = atoll(value); return OK; }
#define NUMBER_OF_KIND(function, key) \
    int function(handle card, int kind, unsigned *out) { READ(card, key); *out = atoi(value); return OK; }
#define STRING(function, key) \
    int function(handle card, char *out, unsigned size) { READ(card, key); snprintf(out, size, "%s", value); return OK; }

int nvmlInitWithFlags(unsigned flags) { READ(0, "init"); standin_users++; return OK; }
int nvmlShutdown(void) { standin_users--; return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { READ(0, "count"); *out = atoi(value); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { READ(0, "cuda"); *out = atoi(value); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { READ(0, "driver"); snprintf(out, size, "%s", value); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) { READ(index + 1, "handle"); *out = index + 1; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle instance, handle *out) { READ(instance, "parent"); *out = atoi(value) + 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, handle *out) {
    char value[TEXT];
    for (*out = 1; *out <= 16; ++*out)
        if (!text(*out, "uuid", value) && !strcmp(uuid, value)) return OK;
    return NOT_FOUND;
}

STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetUUID, "uuid")
NUMBER(nvmlDeviceGetUtilizationRates, "utilization", unsigned)
NUMBER(nvmlDeviceGetPowerUsage, "power", unsigned)
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "power_limit", unsigned)
NUMBER(nvmlDeviceGetTotalEnergyConsumption, "energy", u64)
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, "reasons", u64)
NUMBER_OF_KIND(nvmlDeviceGetTemperature, "temperature")
NUMBER_OF_KIND(nvmlDeviceGetClockInfo, "clock")
NUMBER_OF_KIND(nvmlDeviceGetMaxClockInfo, "max_clock")

int nvmlDeviceGetCudaComputeCapability(handle card, int *major, int *minor) { READ(card, "capability"); sscanf(value, "%d.%d", major, minor); return OK; }

/* "used,reserved,total" in MiB. Version 1 counts the reserve as used. */
int nvmlDeviceGetMemoryInfo(handle card, struct { u64 total, free, used; } *out) {
    u64 used, reserved, total;
    READ(card, "memory");
    sscanf(value, "%llu,%llu,%llu", &used, &reserved, &total);
    out->total = total << 20, out->used = (used + reserved) << 20;
    return OK;
}

/* "pid:amount pid:amount". Returns how many entries there are. */
static unsigned pairs(const char *value, unsigned *pids, long long *amounts) {
    unsigned count = 0;
    for (int length; count < 8 && sscanf(value, "%u:%lld%n", pids + count, amounts + count, &length) == 2; value += length) count++;
    return count;
}

typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } process;
int nvmlDeviceGetComputeRunningProcesses_v2(handle card, unsigned *count, process *out) {
    unsigned pids[8];
    long long mib[8];
    READ(card, "processes");
    *count = pairs(value, pids, mib);
    if (!out) return *count ? INSUFFICIENT_SIZE : OK;
    for (unsigned i = 0; i < *count; i++) out[i] = (process){pids[i], mib[i] < 0 ? -1ULL : (u64)mib[i] << 20};
    return OK;
}

typedef struct { unsigned pid; u64 stamp; unsigned sm, memory, encoder, decoder; } activity;
int nvmlDeviceGetProcessUtilization(handle card, activity *out, unsigned *count, u64 since) {
    unsigned pids[8];
    long long busy[8];
    READ(card, "busy");
    *count = pairs(value, pids, busy);
    if (!out) return *count ? INSUFFICIENT_SIZE : NOT_FOUND;
    for (unsigned i = 0; i < *count; i++) out[i] = (activity){pids[i], since + 1, busy[i]};
    return OK;
}

#ifndef OLD_DRIVER
NUMBER(nvmlDeviceGetCurrentClocksEventReasons, "reasons", u64)
int nvmlDeviceGetComputeRunningProcesses_v3(handle card, unsigned *count, process *out) { return nvmlDeviceGetComputeRunningProcesses_v2(card, count, out); }
int nvmlDeviceGetTemperatureV(handle card, int *out) { return nvmlDeviceGetTemperature(card, 0, (unsigned *)out + 2); }

int nvmlDeviceGetMemoryInfo_v2(handle card, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    READ(card, "memory");
    sscanf(value, "%llu,%llu,%llu", &out->used, &out->reserved, &out->total);
    out->used <<= 20, out->reserved <<= 20, out->total <<= 20;
    return out->version == 0x02000028 ? OK : 25;
}

typedef struct { handle card; int order; } gpm_sample;
int nvmlGpmQueryDeviceSupport(handle card, unsigned *out) { READ(card, "gpm"); out[1] = atoi(value); return OK; }
int nvmlGpmSampleAlloc(gpm_sample **out) { *out = calloc(1, sizeof **out); standin_gpm_samples++; return OK; }
int nvmlGpmSampleFree(gpm_sample *sample) { free(sample); standin_gpm_samples--; return OK; }
int nvmlGpmSampleGet(handle card, gpm_sample *out) { static int taken; READ(card, "gpm"); *out = (gpm_sample){card, ++taken}; return OK; }
int nvmlGpmMetricsGet(struct {
    unsigned version, count;
    gpm_sample *first, *second;
    struct { unsigned id; int status; double value; char *names[3]; } metrics[];
} *request) {
    if (!request->version || request->first->order >= request->second->order) return 2;
    for (unsigned i = 0; i < request->count; i++) {
        char key[16], value[TEXT] = "";
        snprintf(key, sizeof key, "gpm%u", request->metrics[i].id);
        request->metrics[i].status = text(request->first->card, key, value);
        request->metrics[i].value = atof(value);
    }
    return OK;
}
#endif

/* "N.cuda_uuid" is the byte that fills the UUID of CUDA's ordinal N. */
int cuInit(unsigned flags) { READ(0, "cuda_init"); return OK; }
int cuDeviceGet(int *device, int ordinal) { READ(ordinal + 1, "cuda_uuid"); *device = ordinal; return OK; }
int cuDeviceGetUuid_v2(char *out, int device) { READ(device + 1, "cuda_uuid"); memset(out, atoi(value), 16); return OK; }
