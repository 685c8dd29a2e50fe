/* A whole back end in C: one device with memory of its own, which claims float32 Add, Mul and Relu
 * on operands of one shape. Tempra runs all else on the CPU. From the repository's root:
 *
 *   cc -shared -fPIC -Iinclude examples/plugin/example.c -o libtempra-example.so
 *   tempra devices --check ./libtempra-example.so
 */
#include <stdlib.h>
#include <string.h>

#include "tempra/plugin.h"

enum { FLOAT32 = 1, ALIGNMENT = 64, MEMORY = 1 << 30 };
typedef enum { UNCLAIMED, ADD, MUL, RELU } Operation;

static const tempra_host* host;
static _Thread_local const char* message = "";

static int fail(int status, const char* why) {
  message = why;
  return status;
}

static const char* last_error(void) { return message; }

/* The device. It has no state, and no streams since it is synchronous. */

static int device_count(int32_t* count) {
  *count = 1;
  return TEMPRA_OK;
}

static int device_info(int32_t index, tempra_device_info* info) {
  (void)index;
  info->name = "Example";
  info->architecture = "example1";
  info->libraries = "example 1";
  info->flags = TEMPRA_DEVICE_SYNCHRONOUS;
  info->rank = -1; /* Never the default. */
  info->compute_units = 1;
  info->max_layers = 1;
  info->alignment = ALIGNMENT;
  info->memory_total = MEMORY;
  return TEMPRA_OK;
}

static int open_device(int32_t index, tempra_device** device, uint64_t* memory_free) {
  (void)index;
  *device = NULL;
  *memory_free = MEMORY;
  return TEMPRA_OK;
}

/* Memory. A real device would call its driver here. */

static void* address(tempra_buffer buffer) { return (char*)buffer.handle + buffer.offset; }

static int allocate(tempra_device* device, uint64_t size, void** handle) {
  (void)device;
  *handle = size > MEMORY ? NULL : aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 1) * ALIGNMENT);
  return *handle ? TEMPRA_OK : fail(TEMPRA_OUT_OF_MEMORY, "the example device is full");
}

static void release(tempra_device* device, void* handle) {
  (void)device;
  free(handle);
}

static int copy(tempra_stream* stream, tempra_buffer to, tempra_buffer from, uint64_t size,
                int kind) {
  (void)stream, (void)kind;
  memcpy(address(to), address(from), size);
  return TEMPRA_OK;
}

/* Kernels. A kernel keeps its region, and reads it again for each set of sizes. */

struct tempra_kernel {
  tempra_region region;
  char bytes[];
};

struct tempra_prepared {
  Operation operation;
  int32_t first, second; /* Its operands' places among the region's inputs. */
  int64_t count;
};

static void match(void* user, const tempra_outline* outline) {
  tempra_prepared* work = user;
  *work = (tempra_prepared){UNCLAIMED, 0, 0, 1};
  if (outline->node_count != 1) return;
  const tempra_node* node = outline->nodes[0];
  const tempra_operand* result = outline->values[node->output];
  if (result->dtype != FLOAT32 || node->input_count == 0) return;
  for (size_t i = 0; i < node->input_count; ++i) {
    if (outline->values[node->inputs[i]]->rank != result->rank) return;
    for (size_t axis = 0; axis < result->rank; ++axis) {
      if (!outline->same_size(outline, node->inputs[i], axis, node->output, axis)) return;
    }
  }
  for (size_t axis = 0; axis < result->rank; ++axis) work->count *= result->shape[axis];
  work->first = node->inputs[0];
  work->second = node->inputs[node->input_count - 1];
  if (strcmp(node->op, "add") == 0) work->operation = ADD;
  if (strcmp(node->op, "mul") == 0) work->operation = MUL;
  if (strcmp(node->op, "relu") == 0) work->operation = RELU;
}

static int is_claimed(const tempra_region* region) {
  tempra_prepared work;
  return host->read_region(region, NULL, match, &work) == TEMPRA_OK && work.operation != UNCLAIMED;
}

static int list_tactics(tempra_device* device, const tempra_region* region,
                        void (*emit)(void* user, const tempra_tactic* tactic), void* user) {
  (void)device;
  tempra_tactic tactic = {sizeof tactic, "loop", "own", TEMPRA_TACTIC_DETERMINISTIC};
  if (is_claimed(region)) emit(user, &tactic);
  return TEMPRA_OK;
}

static int load(tempra_device* device, const tempra_region* region, const char* tactic,
                tempra_bytes code, tempra_kernel** loaded) {
  (void)device, (void)code;
  if (strcmp(tactic, "loop") != 0 || !is_claimed(region)) {
    return fail(TEMPRA_UNSUPPORTED, "the example has no such tactic for this region");
  }
  tempra_kernel* kernel = malloc(sizeof *kernel + region->graph.size);
  if (!kernel) return fail(TEMPRA_OUT_OF_MEMORY, "the host is out of memory");
  memcpy(kernel->bytes, region->graph.data, region->graph.size);
  kernel->region = (tempra_region){
      sizeof kernel->region, {kernel->bytes, region->graph.size}, region->flags, region->threads};
  *loaded = kernel;
  return TEMPRA_OK;
}

static void unload(tempra_kernel* kernel) { free(kernel); }

static int prepare(const tempra_kernel* kernel, tempra_stream* stream, const int64_t* symbols,
                   tempra_prepared** prepared, uint64_t* workspace) {
  (void)stream;
  tempra_prepared work;
  int status = host->read_region(&kernel->region, symbols, match, &work);
  if (status != TEMPRA_OK) return fail(status, "the region cannot be read");
  *prepared = malloc(sizeof work);
  if (!*prepared) return fail(TEMPRA_OUT_OF_MEMORY, "the host is out of memory");
  **prepared = work;
  *workspace = 0;
  return TEMPRA_OK;
}

static void unprepare(tempra_prepared* prepared) { free(prepared); }

static int launch(tempra_prepared* work, const tempra_launch* call) {
  const float* a = address(call->inputs[work->first]);
  const float* b = address(call->inputs[work->second]);
  float* y = address(call->outputs[0]);
  for (int64_t i = 0; i < work->count; ++i) {
    if (work->operation == ADD) y[i] = a[i] + b[i];
    if (work->operation == MUL) y[i] = a[i] * b[i];
    if (work->operation == RELU) y[i] = a[i] < 0 ? 0 : a[i];
  }
  return TEMPRA_OK;
}

const tempra_plugin* tempra_plugin_entry(const tempra_host* given) {
  static const tempra_plugin table = {
      .struct_size = sizeof table,
      .abi_version = TEMPRA_PLUGIN_ABI_VERSION,
      .kind = "example",
      .last_error = last_error,
      .device_count = device_count,
      .device_info = device_info,
      .open_device = open_device,
      .allocate = allocate,
      .release = release,
      .copy = copy,
      .list_tactics = list_tactics,
      .load = load,
      .unload = unload,
      .prepare = prepare,
      .unprepare = unprepare,
      .launch = launch,
  };
  host = given;
  return &table;
}
