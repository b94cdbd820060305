#pragma once

#include <string>

namespace perseus {

// From now on, the loaded library at `path` finds MPI finalised in every forked child, and its
// calls to finalise or abort MPI do nothing there. The parent is not changed.
//
// mpi4py finalises or aborts in a handler of Py_AtExit, which a child inherits, and which nothing
// can take back. An earlier handler could end the child first, but would not know its exit status.
void hide_mpi_from_children(const std::string& path);

}  // namespace perseus
