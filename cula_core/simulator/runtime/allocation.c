/* Gives torch's CPU tensors the alignment of its CUDA ones, which kernels take for granted.
 *
 * Torch has no setting for that, so this changes which `posix_memalign` its library calls. */
#define _GNU_SOURCE
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CUDA_ALIGNMENT = 512, PAGE = 4096 };

static int allocate_as_cuda(void **memory, size_t alignment, size_t size) {
  return posix_memalign(memory, alignment > CUDA_ALIGNMENT ? alignment : CUDA_ALIGNMENT, size);
}

static size_t entry(const struct link_map *library, long tag) {
  const Elf64_Dyn *each = library->l_ld;
  while (each->d_tag && each->d_tag != tag) each++;
  return each->d_tag ? each->d_un.d_val : 0;
}

void sim_align_allocations(const struct link_map *library, int aligns) {
  const Elf64_Sym *symbols = (void *)entry(library, DT_SYMTAB);
  const char *names = (void *)entry(library, DT_STRTAB);
  const Elf64_Rela *calls = (void *)entry(library, DT_JMPREL);
  for (const Elf64_Rela *each = calls; each < calls + entry(library, DT_PLTRELSZ) / sizeof *each; each++) {
    size_t slot = library->l_addr + each->r_offset;
    if (strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, "posix_memalign")) continue;
    if (!mprotect((void *)(slot & -PAGE), PAGE, PROT_READ | PROT_WRITE)) *(void **)slot = aligns ? allocate_as_cuda : posix_memalign;
  }
}
