template <class Kernel, class Choices>
struct Launcher : LauncherBase<Kernel, Choices> {
  using Base = LauncherBase<Kernel, Choices>;
  // Experts are ranges of rows, so the caller's A and D must be row-major.
  using RowsOfA = std::conditional_t<
      Choices::kExchange, typename Kernel::InternalStrideB, typename Kernel::InternalStrideA>;
  static constexpr bool kServesExperts =
      !cute::is_static_v<cute::tuple_element_t<0, RowsOfA>> &&
      !cute::is_static_v<cute::tuple_element_t<Choices::kExchange, typename Kernel::InternalStrideD>>;
  static_assert(sizeof(RowsOfA) == sizeof(int64_t));

  template <class Table, class Entries>
  static void point(Table &table, Entries entries) { table = (Table)entries; }

  static typename Kernel::Arguments plan(
      const tiletune_kernel &kernel, const tiletune_arguments &call, const GroupTables &tables) {
    auto arguments = Base::common(kernel, call);
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {call.groups, tables.sizes, /*host_problem_shapes=*/nullptr};
    point(arguments.mainloop.ptr_A, tables.a), point(arguments.mainloop.dA, tables.lda);
    point(arguments.mainloop.ptr_B, tables.b), point(arguments.mainloop.dB, tables.ldb);
    point(arguments.epilogue.ptr_C, Choices::kSource ? tables.c : nullptr);
    point(arguments.epilogue.dC, tables.ldc);
    point(arguments.epilogue.ptr_D, tables.d), point(arguments.epilogue.dD, tables.ldd);
    Choices::fuse(arguments.epilogue.thread, call, tables.scale_a, tables.scale_b);
    return arguments;
  }

  static size_t workspace(const tiletune_kernel &kernel, const tiletune_arguments &call) {
    return GroupTables::bytes(call.groups) +
           Kernel::get_workspace_size(plan(kernel, call, GroupTables(nullptr, 0)));
  }

  static int launch(const tiletune_kernel &kernel, tiletune_arguments call, cudaStream_t stream) {
    if (int error = Base::refusal(call)) return error;
    if (call.products ? Choices::kScales : !kServesExperts) return cudaErrorNotSupported;
    GroupTables tables(call.workspace, call.groups);
    int input_bytes = sizeof(typename Base::A), output_bytes = sizeof(typename Base::D);
    bool exchange = Choices::kExchange;
    void *arguments[] = {&call, &tables, &input_bytes, &output_bytes, &exchange};
    static const void *describe = TILETUNE_ENTRY(describe_groups);
    cudaLaunchKernel(describe, (call.groups + 127) / 128, 128, arguments, 0, stream);
    return Base::start(plan(kernel, call, tables), tables.rest, stream);
  }
};
