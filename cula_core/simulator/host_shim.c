/* The calls that CuTeDSL's host code makes into CUDA. Linked into each host function; see host.py. */
#include <string.h>

int (*on_launch)(void *configuration, const char *kernel, void **arguments);
int (*on_attribute)(int attribute);
void *(*on_allocate)(size_t size);

int _cudaLaunchKernelEx(void *configuration, const char *kernel, void **arguments) {
  return on_launch(configuration, kernel, arguments);
}

/* A kernel's handle is its name. */
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) { *kernel = strdup(name); return 0; }
int _cudaLibraryLoadData(void **library) { *library = library; return 0; }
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
