/* libattnprep.so: runs operations on the caller's own stream, and drives the client's side of
 * plans.
 *
 * It makes no RPC and maps only durable caches: the caller does the rest, and passes serialized
 * attnprep.v1 messages and addresses. Any thread may call it, and keeps its current GPU.
 *
 * A function that returns int gives 0, or a gRPC status code with attnprep_last_error() set.
 * A `stream` is a cudaStream_t, and what is enqueued on it can be captured in a CUDA graph. On the
 * CPU device it is ignored, and the work is done before the function returns.
 */
#ifndef ATTNPREP_CLIENT_INPROCESS_ATTNPREP_H_
#define ATTNPREP_CLIENT_INPROCESS_ATTNPREP_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNPREP_ABI_VERSION 1

typedef struct attnprep_session attnprep_session;
typedef struct attnprep_program attnprep_program;
typedef struct attnprep_plan attnprep_plan;

/* Where this process has the memory that a Tensor.region names. Outside a plan the id may be any
 * number but 0 that is not an attached cache's, and the memory need not be shareable. */
typedef struct {
  uint64_t id;
  void* data;
  uint64_t bytes;
} attnprep_region;

/* The ATTNPREP_ABI_VERSION that the library was built with. */
uint32_t attnprep_abi_version(void);

/* The message of this thread's last error. Valid until its next one. */
const char* attnprep_last_error(void);

/* `device` is the service's DeviceInfo. Loads the kernels, so call it before any capture. */
int attnprep_open(const void* device, size_t device_size, attnprep_session** session);

/* Its programs and plans must have been destroyed. This and the other destroyers take NULL. */
void attnprep_close(attnprep_session* session);

/* Maps a durable cache, given the service's `address`, such as "unix:/run/attnprep/gpu0.sock", and
 * the Cache message. The mapping, and all that is launched on it, outlives the service. */
int attnprep_map(attnprep_session* session, const char* address, const void* cache,
                 size_t cache_size, void** slab);

/* Undoes that, as closing the session does. The streams must be done with the slab. */
void attnprep_unmap(attnprep_session* session, void* slab);

/* Lets operations use an open cache, as a region and for its views. `cache` is the Cache message
 * and `slab` is this process's mapping. FAILED_PRECONDITION if its layout version is not the
 * library's. Not during a capture. Kernels count their faults in an attached cache, where /metrics
 * finds them. */
int attnprep_attach(attnprep_session* session, const void* cache, size_t cache_size, void* slab);

/* Programs and plans that were made while the cache was attached must not run after it is unmapped.
 */
void attnprep_detach(attnprep_session* session, uint64_t cache_id);

/* Checks the `ops` of `stage`, a Stage message, and allocates nothing on the device. Inline tensors
 * are refused. Working memory, and outputs without a tensor, go into `scratch`, which is aligned to
 * 256 bytes. If that is NULL or too small, the program can be described but not launched. */
int attnprep_program_create(attnprep_session* session, const void* stage, size_t stage_size,
                            const attnprep_region* regions, size_t region_count, void* scratch,
                            uint64_t scratch_bytes, attnprep_program** program);

/* The scratch that the program needs. Often 0. */
uint64_t attnprep_program_scratch_bytes(const attnprep_program* program);

/* A PlannedStage message that lives as long as the program. Its `outputs` are those without a
 * tensor, each with its type, its shape and, as workspace_offset, its place in the scratch. */
const void* attnprep_program_outputs(const attnprep_program* program, size_t* size);

int attnprep_program_launch(const attnprep_program* program, void* stream);

/* Launches in flight, and captured graphs, do not need the program. */
void attnprep_program_destroy(attnprep_program* program);

/* Makes the client's side of a plan from the CreatePlanRequest and the Plan that answered it.
 * `workspace` is this process's mapping, with any id. In-process stages need their caches attached
 * and their other memory in `regions`. Not during a capture. */
int attnprep_plan_create(attnprep_session* session, const void* request, size_t request_size,
                         const void* planned, size_t planned_size, const attnprep_region* workspace,
                         const attnprep_region* regions, size_t region_count, attnprep_plan** plan);

/* The stage may start once the stream comes here. An in-process stage runs here. */
int attnprep_plan_signal(attnprep_plan* plan, uint32_t stage, void* stream);

/* The stream goes on once the stage and all before it are done, or the plan has failed. */
int attnprep_plan_wait(attnprep_plan* plan, uint32_t stage, void* stream);

/* Both, and faster than the two in a row. */
int attnprep_plan_run(attnprep_plan* plan, uint32_t stage, void* stream);

/* Whether every wait that the streams have passed so far gave good results. ABORTED if not, and so
 * until the plan is reset. It reads one word of host memory: call it after each step. */
int attnprep_plan_status(const attnprep_plan* plan);

/* Call it when ResetPlan has returned. */
void attnprep_plan_reset(attnprep_plan* plan);

/* Its streams must have drained, and graphs that captured it must not be replayed again. */
void attnprep_plan_destroy(attnprep_plan* plan);

#ifdef __cplusplus
}
#endif

#endif /* ATTNPREP_CLIENT_INPROCESS_ATTNPREP_H_ */
