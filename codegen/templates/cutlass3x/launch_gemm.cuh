template <class Kernel, class Choices>
struct Launcher : LauncherBase<Kernel, Choices> {
  using Base = LauncherBase<Kernel, Choices>;

  static typename Kernel::Arguments plan(const tiletune_kernel &kernel, tiletune_arguments call) {
    tiletune_product &p = call.product;
    if (call.batch <= 1) call.stride_a = call.stride_b = call.stride_c = call.stride_d = 0;
    // C gets a tensor map even when it is not read.
    if (call.beta == 0) p.c = p.d, p.ldc = p.ldd, call.stride_c = call.stride_d;
    if (Choices::kExchange) p = exchanged(p), std::swap(call.stride_a, call.stride_b);

    auto arguments = Base::common(kernel, call);
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {p.m, p.n, p.k, std::max(1, call.batch)};
    auto &mainloop = arguments.mainloop;
    mainloop.ptr_A = static_cast<decltype(mainloop.ptr_A)>(p.a);
    mainloop.ptr_B = static_cast<decltype(mainloop.ptr_B)>(p.b);
    mainloop.dA = stride<decltype(mainloop.dA)>(p.lda, call.stride_a);
    mainloop.dB = stride<decltype(mainloop.dB)>(p.ldb, call.stride_b);
    auto &epilogue = arguments.epilogue;
    epilogue.ptr_C = static_cast<decltype(epilogue.ptr_C)>(Choices::kSource ? p.c : nullptr);
    epilogue.ptr_D = static_cast<decltype(epilogue.ptr_D)>(p.d);
    epilogue.dC = stride<decltype(epilogue.dC)>(p.ldc, call.stride_c);
    epilogue.dD = stride<decltype(epilogue.dD)>(p.ldd, call.stride_d);
    Choices::fuse(epilogue.thread, call, call.scale_a, call.scale_b);
    return arguments;
  }

  static size_t workspace(const tiletune_kernel &kernel, const tiletune_arguments &call) {
    return Kernel::get_workspace_size(plan(kernel, call));
  }

  static int launch(
      const tiletune_kernel &kernel, const tiletune_arguments &call, cudaStream_t stream) {
    if (int error = Base::refusal(call)) return error;
    return Base::start(plan(kernel, call), call.workspace, stream);
  }
};
