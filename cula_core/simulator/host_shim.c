/* The calls that CuTeDSL's host code makes into CUDA. Linked into each host function; see host.py. */
#include <stdlib.h>
#include <string.h>

typedef struct { const void *binary; char name[]; } Kernel;

void (*on_launch)(void *configuration, const void *binary, const char *name, void **arguments);
int (*on_attribute)(int attribute);
void *(*on_allocate)(size_t size);

int _cudaLaunchKernelEx(void *configuration, const Kernel *kernel, void **arguments) {
  on_launch(configuration, kernel->binary, kernel->name, arguments);
  return 0;
}

/* A library's handle is the address of its binary. */
int _cudaLibraryGetKernel(Kernel **kernel, const void *library, const char *name) {
  *kernel = malloc(sizeof **kernel + strlen(name) + 1);
  (*kernel)->binary = library, strcpy((*kernel)->name, name);
  return 0;
}

int _cudaLibraryLoadData(const void **library, const void *binary) { *library = binary; return 0; }
int _cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 1; return 0; }
int _cudaDeviceGetAttribute(int *value, int attribute) { *value = on_attribute(attribute); return 0; }
int _cuKernelGetAttribute(int *value) { *value = 0; return 0; }
int _cudaGetDevice(int *device) { *device = 0; return 0; }
int _cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int _cudaMalloc(void **memory, size_t size) { *memory = on_allocate(size); return 0; }
int _cudaMemcpy(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }
int _cudaLibraryUnload(void) { return 0; }
int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
void CuteDSLRT_TVMFFISetRaisedCudaError(void) {}
void cuda_dialect_unload_library_once(void) {}

int cuda_dialect_init_library_once(void **state, int (*init)(void *), int (*load)(void *, int)) {
  return *state ? 0 : init(state) || load(state, 0);
}
