#include "engine/mismatch.h"

#include <algorithm>
#include <map>

#include "support/serial.h"

namespace perseus {
namespace {

constexpr size_t kMostLines = 16;

std::string first_difference(const std::vector<Description>& descriptions) {
  constexpr const char* kSubjects[Description::kFieldCount] = {"",
                                                               "the operation for ",
                                                               "the type of ",
                                                               "the shape of ",
                                                               "the device of ",
                                                               "the root of ",
                                                               "the scale factors of ",
                                                               "the compression of "};
  for (size_t field = 0; field < Description::kFieldCount; ++field) {
    for (const Description& each : descriptions) {
      if (each.fields[field] != descriptions[0].fields[field]) return kSubjects[field];
    }
  }
  return "";
}

}  // namespace

std::string explain_mismatch(Lane& lane, const Operation& operation) {
  Writer own;
  for (const std::string& field : Description(operation.request).fields) own.text(field);

  std::vector<Description> descriptions;
  std::vector<std::string> texts;
  for (const std::string& message : lane.gather(own.bytes())) {
    Reader reader(message);
    for (std::string& field : descriptions.emplace_back().fields) field = reader.text();
    texts.push_back(descriptions.back().text());
  }
  return "ranks disagree on " + first_difference(descriptions) + operation.label() + ":" +
         tabulate_by_rank(texts);
}

std::string tabulate_by_rank(const std::vector<std::string>& texts) {
  std::map<std::string_view, std::vector<int>> ranks_by_text;
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    ranks_by_text[texts[rank]].push_back(static_cast<int>(rank));
  }
  std::vector<std::vector<int>> groups;
  for (auto& [text, ranks] : ranks_by_text) groups.push_back(std::move(ranks));
  std::sort(groups.begin(), groups.end());

  std::string table;
  for (size_t line = 0; line < std::min(groups.size(), kMostLines); ++line) {
    table += "\n  " + list_ranks(groups[line]) + ": " + texts[groups[line].front()];
  }
  if (groups.size() > kMostLines) {
    table += "\n  and " + std::to_string(groups.size() - kMostLines) + " more variants";
  }
  return table;
}

}  // namespace perseus
