#include "engine/history.h"

namespace perseus {

void History::note(const Request& request, uint64_t unnamed_index) {
  Item& item = items_[count_++ % items_.size()];
  item.kind = request.kind;
  item.name = request.name;
  item.unnamed_index = unnamed_index;
  if (item.unnamed_index == 0) return;
  item.type_name = request.type_name;
  item.shape = request.shape;
}

// A number says little, so an unnamed operation is shown with its tensor.
std::string History::text() const {
  std::string text;
  for (size_t at = count_ - std::min(count_, items_.size()); at < count_; ++at) {
    const Item& item = items_[at % items_.size()];
    text +=
        (text.empty() ? "" : "; ") + Operation::label_of(item.kind, item.name, item.unnamed_index);
    if (item.kind == Kind::Join) continue;
    const bool shows_tensor = item.unnamed_index > 0 && !item.type_name.empty();
    const std::string tensor =
        shows_tensor ? " of " + item.type_name + " " + shape_text(item.shape) : "";
    text += " (" + name_of(item.kind) + tensor + ")";
  }
  return text.empty() ? "none" : text;
}

}  // namespace perseus
