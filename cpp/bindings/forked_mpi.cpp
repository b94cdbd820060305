#include "bindings/forked_mpi.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <stdexcept>

// A library calls another through a slot that the loader fills in. The child overwrites its copy.

namespace perseus {
namespace {

int do_nothing() { return 0; }

int say_finalized(int* flag) {
  *flag = 1;
  return 0;
}

const std::map<std::string, void*> kStandIns{
    {"MPI_Abort", reinterpret_cast<void*>(do_nothing)},
    {"MPI_Finalize", reinterpret_cast<void*>(do_nothing)},
    {"MPI_Finalized", reinterpret_cast<void*>(say_finalized)}};

// By the address of the slot. Never destroyed, as an exit handler may fork.
auto& stand_in_for_slot = *new std::map<uintptr_t, void*>;

void overwrite_slots() {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (const auto& [slot, stand_in] : stand_in_for_slot) {
    // The loader may have made it read-only.
    if (mprotect(reinterpret_cast<void*>(slot - slot % page), page, PROT_READ | PROT_WRITE) == 0)
      *reinterpret_cast<void**>(slot) = stand_in;
  }
}

void find_slots(const link_map& library) {
  std::map<Elf64_Sxword, uintptr_t> entries;
  for (auto* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    entries[entry->d_tag] = entry->d_un.d_val;
  }
  // Some loaders have added the library's base already.
  const auto address = [&](int tag) {
    return entries[tag] + (entries[tag] < library.l_addr ? library.l_addr : 0);
  };
  const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* const names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* const relocations = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (size_t i = 0; i < entries[bytes] / sizeof *relocations; ++i) {
      const Elf64_Rela& each = relocations[i];
      const auto found = kStandIns.find(names + symbols[ELF64_R_SYM(each.r_info)].st_name);
      if (found != kStandIns.end())
        stand_in_for_slot[library.l_addr + each.r_offset] = found->second;
    }
  }
}

}  // namespace

void hide_mpi_from_children(const std::string& path) {
  static bool is_hidden = false;
  if (is_hidden) return;
  void* const handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);  // kept, as the slots are
  link_map* library = nullptr;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library) != 0) {
    throw std::invalid_argument(path + " is not a library that this process has loaded");
  }
  find_slots(*library);
  is_hidden = pthread_atfork(nullptr, nullptr, overwrite_slots) == 0;
}

}  // namespace perseus
